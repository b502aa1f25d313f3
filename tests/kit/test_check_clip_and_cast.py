"""`check_clip` and `check_cast`: correct functions pass, and each planted fault is named."""

import ml_dtypes
import numpy as np
import pytest
import torch

import fusestep as fs
from fusestep.testing import check_cast, check_clip
from fusestep.testing._floats import BF16, F16, F32, F64
from kit.reports import assert_report, report_of


def norm_of(arrays):
    return np.sqrt(sum(np.sum(np.square(x, dtype=F64)) for x in arrays))


def clipping(
    norm=norm_of, factor=lambda limit, norm: min(1, limit / (norm + 1e-6)), part=lambda arrays: arrays
):
    def clip(arrays, max_norm):
        scale = np.float32(factor(max_norm, norm(arrays)))
        for x in part(arrays):
            x *= scale

    return clip


def overrunning(arrays, max_norm):
    clipping()(arrays, max_norm)
    np.lib.stride_tricks.as_strided(arrays[0], (arrays[0].size + 1,), (4,))[-1] = 0


SCALED = "must be scaled in place"
CLIP_FAULTS = {
    "each": (lambda arrays, limit: [clipping()([x], limit) for x in arrays], SCALED, "by its own norm"),
    "by value": (
        lambda arrays, limit: [np.clip(x, -limit, limit, out=x) for x in arrays],
        SCALED,
        "by value",
    ),
    "grows": (clipping(factor=lambda limit, norm: limit / (norm + 1e-6)), SCALED, "not capped at 1"),
    "no root": (clipping(lambda arrays: norm_of(arrays) ** 2), SCALED, "square root"),
    "norms added": (clipping(lambda arrays: sum(norm_of([x]) for x in arrays)), SCALED, "added up"),
    "last left out": (clipping(lambda arrays: norm_of(arrays[:-1])), SCALED, "last array is left out"),
    "last not scaled": (clipping(part=lambda arrays: arrays[:-1]), SCALED, "last array is not scaled"),
    "copies": (clipping(part=lambda arrays: [x.copy() for x in arrays]), SCALED, "not scaled in place"),
    "0/0": (clipping(factor=lambda limit, norm: min(norm, limit) / norm), SCALED, "0/0"),
    "16-bit norm": (
        clipping(lambda arrays: float(BF16.type(norm_of(arrays)))),
        SCALED,
        "rounded to bfloat16",
    ),
    "ravel": (clipping(part=lambda arrays: [x.ravel() for x in arrays]), SCALED, "contiguous"),
    "large epsilon": (clipping(factor=lambda limit, norm: min(1, limit / (norm + 1e-3))), SCALED, None),
    "overrun": (overrunning, "nothing outside", "past an end"),
    "no 0-d": (clipping(part=lambda arrays: [x[:] for x in arrays]), "must not raise", None),
}


@pytest.mark.parametrize("fault", CLIP_FAULTS)
def test_a_planted_fault_of_a_clip_is_named_and_reproduced_in_a_small_case(fault):
    wrong, broken, mistake = CLIP_FAULTS[fault]
    variables = assert_report(report_of(check_clip, wrong), broken, mistake, "clip", clipping(), wrong)
    assert sum(x.size for x in variables["arrays"]) <= 4


def test_correct_clips_pass(backend):
    check_clip(lambda arrays, max_norm: fs.clip_by_global_norm_(arrays, max_norm, backend=backend))


def test_pytorchs_norm_overflows_and_has_no_other_fault():
    def clip(arrays, max_norm):
        params = [torch.from_numpy(x) for x in arrays]
        for param in params:
            param.grad = param.detach()
        torch.nn.utils.clip_grad_norm_(params, max_norm)

    report = report_of(check_clip, clip)
    assert_report(report, SCALED, "the squares overflow float32", "clip", clipping(), clip)
    check_clip(lambda arrays, limit: (clip if norm_of(arrays) < 1.8e19 else clipping())(arrays, limit))


def from_bits(change, nan=True):
    def cast(x):
        result = np.asarray((change(x.view(np.uint32)) >> 16).astype(np.uint16)).view(BF16)
        return np.where(np.isnan(x), BF16.type(np.nan), result) if nan else result

    return cast


def after(change, target=BF16):
    return lambda x: np.asarray(change(x)).astype(target)


def without_tail(x):
    result = x.astype(BF16)
    result.reshape(-1)[x.size // 8 * 8 or x.size :] = 0
    return result


def writing(x):
    x[...] = x.astype(BF16)
    return x.astype(BF16)


def writing_beside(x):
    np.lib.stride_tricks.as_strided(x, (x.size + 1,), (4,))[-1] = 0
    return x.astype(BF16)


ROUNDED, TINY = "rounded once", float(np.finfo(F16).tiny)
CAST_FAULTS = {
    "cut off": (from_bits(lambda bits: bits), BF16, ROUNDED, "cut off"),
    "ties away": (from_bits(lambda bits: bits + 0x8000), BF16, ROUNDED, "away from zero"),
    "ties down": (from_bits(lambda bits: bits + 0x7FFF), BF16, ROUNDED, "towards zero"),
    "NaN": (
        from_bits(lambda bits: bits + 0x7FFF + (bits >> 16 & 1), nan=False),
        BF16,
        ROUNDED,
        "NaN becomes",
    ),
    "twice": (after(lambda x: x.astype(F16)), BF16, ROUNDED, "twice, first to float16"),
    "flushed": (after(lambda x: np.where(abs(x) < TINY, x * 0, x), F16), F16, ROUNDED, "flushed"),
    "saturates": (after(lambda x: np.clip(x, -65504, 65504), F16), F16, ROUNDED, "saturates"),
    "-0": (lambda x: np.asarray(x.astype(BF16) + BF16.type(0)), BF16, ROUNDED, "sign of zero"),
    "tail": (without_tail, BF16, ROUNDED, "the tail is skipped"),
    "order": (after(lambda x: x.ravel("K").reshape(x.shape)), BF16, ROUNDED, "contiguous"),
    "other dtype": (after(np.array, F16), BF16, "target's dtype", None),
    "writes": (writing, BF16, "must not be written", None),
    "overrun": (writing_beside, BF16, "nothing outside", None),
    "no 0-d": (after(lambda x: x[:]), BF16, "must not raise", None),
}


@pytest.mark.parametrize("fault", CAST_FAULTS)
def test_a_planted_fault_of_a_cast_is_named_and_reproduced_in_a_small_case(fault):
    wrong, target, broken, mistake = CAST_FAULTS[fault]
    report = report_of(check_cast, wrong, F32, target)
    assert assert_report(report, broken, mistake, "cast", after(np.array, target), wrong)["x"].size <= 9


def test_a_cast_must_not_write_even_the_payload_of_a_nan():
    def cast(x):
        x[np.isnan(x)] = np.nan
        return x.astype(BF16)

    assert "must not be written" in report_of(check_cast, cast, F32, BF16)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (F32, BF16),
        (BF16, F32),
        (F16, BF16),
        (BF16, F16),
        (F32, ml_dtypes.float8_e4m3fn),
        (F32, ml_dtypes.float8_e5m2),
    ],
)
def test_the_casts_of_ml_dtypes_pass(source, target):
    check_cast(lambda x: x.astype(target), source, target)


@pytest.mark.parametrize("target", [F32, F16, BF16], ids=str)
def test_our_cast_from_float64_rounds_once_where_one_through_float32_does_not(target):
    check_cast(lambda x: fs.cast(x, target), F64, target)
    if target != F32:
        assert "twice, first to float32" in report_of(
            check_cast, after(lambda x: x.astype(F32), target), F64, target
        )
