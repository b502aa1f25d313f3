"""Element-by-element comparisons. Any NaN equals any NaN, and no element is left out."""

import numpy as np

from .floats import bits, wide


def _report(wrong, name, **shown):
    if np.any(wrong):
        index = tuple(map(int, np.argwhere(wrong)[0]))
        details = ", ".join(
            f"{label} {float(np.broadcast_to(x, np.shape(wrong))[index])!r}" for label, x in shown.items()
        )
        raise AssertionError(
            f"{name}: {np.sum(wrong)} of {np.size(wrong)} elements are wrong, first at {index}: {details}"
        )


def _both_nan(a, b):
    return np.isnan(wide(a)) & np.isnan(wide(b))


def _same_kind(actual, expected, name):
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        raise AssertionError(f"{name} is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}")
    return actual, expected


def assert_same_bits(actual, expected, name="array"):
    actual, expected = _same_kind(actual, expected, name)
    if actual.tobytes() != expected.tobytes():
        wrong = (bits(actual) != bits(expected)) & ~_both_nan(actual, expected)
        _report(wrong, name, got=actual, expected=expected)


def _rank(x):
    """Numbers the floats of a format in order, with both zeros at 0."""
    sign = 1 << 8 * x.itemsize - 1
    magnitude = (bits(x) & (sign - 1)).astype(object)
    return np.where(bits(x) & sign, -magnitude, magnitude)


def assert_within_ulps(actual, expected, ulps, name="array"):
    actual, expected = (np.atleast_1d(x) for x in _same_kind(actual, expected, name))
    apart = (abs(_rank(actual) - _rank(expected)) > ulps) | np.isnan(wide(actual)) | np.isnan(wide(expected))
    _report(apart & ~_both_nan(actual, expected), name, got=actual, expected=expected)


@np.errstate(all="ignore")
def assert_within(actual, expected, name="array"):
    """`expected` is a `bounds.Bounded`. Its infinities and NaN must be met exactly."""
    actual, (value, error) = wide(actual), expected
    if actual.shape != np.shape(value):
        raise AssertionError(f"{name} has shape {actual.shape}, not {np.shape(value)}")
    right = (actual == value) | _both_nan(actual, value) | (abs(actual - value) <= error) | np.isinf(error)
    _report(~right, name, got=actual, expected=value, bound=error)
