"""Private: AdamW's update kernel, with every operation in the order of csrc/math/adamw.h."""

from ...tables import INT8, UINT8
from ..vectors import compact, formulas
from ..vectors.vector import Vector
from .frames import Frame, Register
from .update import Update


def adamw(frame: Frame, is_compact: int, param: int, grad: int, master: int, m_dtype: int) -> None:
    coded = m_dtype == INT8
    v_dtype = UINT8 if coded else m_dtype
    update = Update(frame, bool(is_compact), param, grad, master, (m_dtype, v_dtype, v_dtype))
    first, second, maximum = update.slots
    stored = update.coefficients.as_type("fs_coefficients")
    names = "decay", "beta1", "gain1", "beta2", "gain2", "step_size", "eps"
    decay, beta1, gain1, beta2, gain2, step_size, eps = (frame.splat(stored[name]) for name in names)
    moves_weights = stored["moves_weights"].is_set()

    def flushed(moment: Vector) -> Vector:
        """8-bit codes are never subnormal."""
        return moment if coded else formulas.flush(moment)

    def kept(m: Vector, v: Vector) -> list[Vector]:
        """The moments to store. The weight moves by the moments as they were before this and the rounding."""
        return compact.without_outliers(("signed", "positive"), (m, v)) if coded else [m, v]

    with update.each_vector(optional_slots=[maximum]) as (i, g, noise):
        p, m, v = update.weights.load(i), first.load(i), second.load(i)
        m, v = flushed(beta1 * m + gain1 * g), flushed(beta2 * v + (gain2 * g) * g)
        for moment, new in zip((first, second), kept(m, v), strict=True):
            moment.store(i, new, noise)
        divisor = Register(v)
        with frame.builder.if_then(maximum.is_present, likely=False):
            v_max = maximum.load(i)
            divisor.set(flushed(v_max.unless((v_max < v) | v.is_nan(), v)))
            maximum.store(i, kept(m, divisor.get())[1], noise)
        with frame.builder.if_then(moves_weights, likely=True):
            update.weights.store(i, p * decay - step_size * m / (divisor.get().apply("sqrt") + eps), noise)
