"""Private: the limits on hyper-parameters. csrc/math/ranges.h has the same ones, and gives their reasons."""

# A scheduled rate or decay that is at most this far below zero is a rounding error, and counts as zero.
ROUNDING_SLACK = 2.0**-22
# The slack of a value that float32 cannot hold.
FLOAT64_SLACK = 2.0**-30
# The least positive eps, by the precision of the arithmetic.
LEAST_EPS = {"float32": 1e-15, "float64": 1e-150}
