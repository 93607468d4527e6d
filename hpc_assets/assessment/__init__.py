"""What people say of the clusters: descriptions, their agreement, and the odd-one-out test."""
