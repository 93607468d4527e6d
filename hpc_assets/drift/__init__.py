"""How far new slides are from the training slides."""
