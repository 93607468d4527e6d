"""The product's side of each comparison."""
