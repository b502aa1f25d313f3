"""Private: the path from XLA to the C libraries."""
