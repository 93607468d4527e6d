"""One module for each stage: it makes the input, runs both sides, and compares them."""
