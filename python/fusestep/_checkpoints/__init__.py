"""Private: checkpoint files, and the entries in them."""
