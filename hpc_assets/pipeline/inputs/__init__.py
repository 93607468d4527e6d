"""The user's files as tables, and the pins that every fit reads."""
