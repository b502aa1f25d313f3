"""Private: runs calls on a back end, checks their options, and words their errors and results."""
