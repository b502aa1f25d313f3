"""Checks a runner against float64 arithmetic, so that none can win by doing less.

The check uses a miniature of the workload: the bound on a float32 norm grows with the number of
terms, and at full size it would let anything pass.
"""

from dataclasses import replace

import ml_dtypes
import numpy as np

from fusestep._bench.inputs import Array, StepInputs, cast_source
from fusestep._bench.runner import CastRunner, Contender, Runner, StepRunner
from fusestep._bench.workloads import (
    BETAS,
    DTYPES,
    EPS,
    LR,
    MAX_NORM,
    WEIGHT_DECAY,
    CastWorkload,
    StepWorkload,
    Workload,
)
from fusestep.kernels import reference
from fusestep.kernels.tables import Group

_GROUP = Group(*BETAS, EPS, WEIGHT_DECAY)
_SHAPES = ((37, 29), (128,), (3,))  # whole vectors and tails
_CAST_ELEMENTS = 100_003
_STEPS = 3
_ROUNDOFF = 2.0**-24  # of float32


class DisagreementError(Exception):
    """A runner computed something other than its workload."""


def check_agreement(name: str, contender: Contender, workload: Workload) -> None:
    """Raise DisagreementError unless every variant of the contender computes the workload."""
    miniature: Workload
    if isinstance(workload, StepWorkload):
        miniature = replace(workload, shapes=_SHAPES)
    else:
        miniature = replace(workload, elements=_CAST_ELEMENTS)
    runner = contender.runner(miniature)
    label = f"{name} on {workload.name}"
    if isinstance(runner, StepRunner) and isinstance(miniature, StepWorkload):
        _check_steps(label, runner, miniature)
    elif isinstance(runner, CastRunner) and isinstance(miniature, CastWorkload):
        _check_cast(label, runner, miniature)


def _flat(arrays: list[Array]) -> Array:
    return np.concatenate([array.ravel() for array in arrays]).astype(np.float64)


def _run_once(runner: Runner, variant: str) -> None:
    runner.variant = variant
    runner.prepare()
    runner.run()
    runner.release()


def _require_close(what: str, actual: Array, expected: Array, tolerance: Array) -> None:
    wrong = np.flatnonzero(~(np.abs(actual - expected) <= tolerance))  # written so that NaN is wrong
    if wrong.size:
        index = wrong[0]
        raise DisagreementError(
            f"{what}[{index}] is {actual[index]:.9g}, not {expected[index]:.9g} ± {tolerance[index]:.2g}"
            f" ({wrong.size} of {actual.size} elements are wrong)"
        )


def _check_steps(label: str, runner: StepRunner[object], workload: StepWorkload) -> None:
    # Relative error of a moment: a float32 sum of squares in any order, then 1 - β2 formed from a
    # float32 β2 (in the average and again in its bias correction), then a few dozen roundings.
    relative = (workload.elements + 2 / (1 - _GROUP.beta2) + 50) * _ROUNDOFF
    inputs = StepInputs(workload)
    weights = _flat(inputs.weights())
    m, m_without_cancellation, v, weight_error = np.zeros((4, workload.elements))
    param_roundoff = 2.0**-8 if workload.mixed else 0.0

    for t, variant in enumerate(runner.variants * _STEPS, start=1):
        grad = np.mean([_flat(grads) for grads in inputs.micro_batches(t - 1)], axis=0)
        if workload.clipped:
            grad *= reference.clip_factor(reference.global_norm([grad]), MAX_NORM)
        m, v = reference.first_moment(m, grad, _GROUP), reference.second_moment(v, grad, _GROUP)
        m_without_cancellation = reference.first_moment(m_without_cancellation, np.abs(grad), _GROUP)
        longest_move = -reference.new_weight(np.zeros(()), m_without_cancellation, v, t, LR, _GROUP)
        weight_error += 2 * relative * longest_move + 4 * _ROUNDOFF * np.abs(weights)
        weights = reference.new_weight(weights, m, v, t, LR, _GROUP)

        _run_once(runner, variant)
        params, masters, actual_m, actual_v = map(_flat, runner.state())
        where = f"{label}, step {t}" + (f" ({variant})" if variant else "")
        _require_close(f"{where}: m", actual_m, m, relative * m_without_cancellation)
        _require_close(f"{where}: v", actual_v, v, relative * v)
        _require_close(f"{where}: master", masters, weights, weight_error)
        _require_close(f"{where}: parameter", params, masters, param_roundoff * np.abs(masters))


def _check_cast(label: str, runner: CastRunner, workload: CastWorkload) -> None:
    _run_once(runner, runner.variants[0])
    expected = _flat([cast_source(workload)])
    # Half a spacing of the target, and of the float32 through which PyTorch narrows float64.
    spacing = float(ml_dtypes.finfo(DTYPES[workload.target]).eps)  # type: ignore[no-untyped-call]
    relative = spacing / 2 + _ROUNDOFF
    _require_close(f"{label}: output", _flat([runner.output()]), expected, relative * np.abs(expected))
