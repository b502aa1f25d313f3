"""Private: AdamW's update kernel, as in csrc/cpu/update.c and update_compact.c."""

from ...tables import INT8, UINT8
from ..vectors import compact, formulas
from ..vectors.formulas import VectorCoefficients
from ..vectors.vector import Vector
from .frames import Frame, Register
from .update import Update


def adamw(frame: Frame, is_compact: int, param: int, grad: int, master: int, m_dtype: int) -> None:
    coded = m_dtype == INT8
    v_dtype = UINT8 if coded else m_dtype
    update = Update(frame, bool(is_compact), param, grad, master, (m_dtype, v_dtype, v_dtype))
    first, second, maximum = update.slots
    stored = update.coefficients.as_type("fs_coefficients")
    c = VectorCoefficients(*(frame.splat(stored[name]) for name in VectorCoefficients._fields))
    moves_weights = stored["moves_weights"].is_set()

    def flushed(moment: Vector) -> Vector:
        """8-bit codes are never subnormal."""
        return moment if coded else formulas.flush(moment)

    def kept(m: Vector, v: Vector) -> list[Vector]:
        """The moments to store. The weight moves by the moments as they were before this and the rounding."""
        return compact.without_outliers(("signed", "positive"), (m, v)) if coded else [m, v]

    with update.each_vector(optional_slots=[maximum]) as (i, g, noise):
        p, m, v = update.weights.load(i), first.load(i), second.load(i)
        m, v = flushed(formulas.first_moment(m, g, c)), flushed(formulas.second_moment(v, g, c))
        for moment, new in zip((first, second), kept(m, v), strict=True):
            moment.store(i, new, noise)
        divisor = Register(v)
        with frame.builder.if_then(maximum.is_present, likely=False):
            divisor.set(flushed(formulas.running_max(maximum.load(i), v)))
            maximum.store(i, kept(m, divisor.get())[1], noise)
        with frame.builder.if_then(moves_weights, likely=True):
            update.weights.store(i, formulas.new_weight(p, m, divisor.get(), c), noise)
