"""The targets on a GPU: python -m bench.gpu. They were set for an H100, and GPT-2 XL needs its 80 GB.

fusestep races one peer at a time, since all of them at once would not fit, and the closest race counts.
"""

import argparse
import gc
import importlib.util
import os
import sys
from collections.abc import Callable, Collection, Mapping
from functools import partial

import torch

from bench import gpu_runners
from bench.targets import Target, Verdict, format_verdicts
from fusestep._bench.agreement import check_agreement
from fusestep._bench.inputs import StepInputs
from fusestep._bench.runner import Contender, Runner
from fusestep._bench.timing import time_interleaved
from fusestep._bench.workloads import StepWorkload, gpt2_shapes, small_shapes, step_workloads

Maker = Callable[[StepInputs, int], Runner]

STEPS_PER_RUN = 10
MODELS = {"small": gpt2_shapes(), "xl": gpt2_shapes(1600, 48)}
MANY_SMALL = small_shapes()
# JAX comes last, because it keeps its memory.
PEERS: dict[str, Maker] = {
    "fused": gpu_runners.TorchFused,
    "compile": gpu_runners.TorchCompiled,
    "optax": gpu_runners.optax_step,
}
_SPEEDUPS = {"plain": 1.12, "clipped": 1.4, "mixed": 1.9}
_TITLES = {"small": "GPT-2 small", "xl": "GPT-2 XL"}

TARGETS = {
    **{
        f"{name}/{model}": Target(f"{name}, {title}, speed vs fastest peer", "x", speedup)
        for model, title in _TITLES.items()
        for name, speedup in _SPEEDUPS.items()
    },
    "small/small": Target("1,000 small tensors, speed vs fastest peer", "x", 10),
    "copy/small": Target("plain, GPT-2 small, share of copy bandwidth", "x"),
    "copy/xl": Target("plain, GPT-2 XL, share of copy bandwidth", "x", 0.95),
    **{
        f"compact/{model}": Target(f"compact, {title}, speed vs our mixed", "x", 1.4)
        for model, title in _TITLES.items()
    },
    "flashoptim/small": Target("compact, GPT-2 small, speed vs FlashOptim", "x", 3),
    "flashoptim/xl": Target("compact, GPT-2 XL, speed vs FlashOptim", "x"),
}


def _speedup(label: str, workload: StepWorkload, ours: Maker, other: Maker, rounds: int) -> float:
    gc.collect()
    torch.cuda.empty_cache()
    runners = {
        name: make(StepInputs(workload), STEPS_PER_RUN) for name, make in (("ours", ours), ("other", other))
    }
    # Without pauses, in which the GPU would lower its clock.
    ours_ms, other_ms = (
        1e3 * t.median / STEPS_PER_RUN for t in time_interleaved(runners, rounds, 0).values()
    )
    print(f"{label}: {ours_ms:.3f} ms a step, against {other_ms:.3f}", file=sys.stderr, flush=True)
    return other_ms / ours_ms


def _check(name: str, make: Maker, workload: StepWorkload) -> None:
    check_agreement(name, Contender("peer", "", lambda inputs: make(inputs, 1)), workload)


def _workloads(model: str) -> Mapping[str, StepWorkload]:
    names = {*_SPEEDUPS, "small"} if model == "small" else _SPEEDUPS.keys()
    return {w.name: w for w in step_workloads(MODELS[model], MANY_SMALL) if w.name in names}


def measure(
    rounds: int, models: Collection[str] = tuple(MODELS), peers: Collection[str] = tuple(PEERS)
) -> dict[str, float]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # JAX never gives memory back. This is room for its own state and gradients, and leaves room for ours.
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # the older name, and it refuses both at once
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.6")
    ours, compact = gpu_runners.Fusestep, partial(gpu_runners.Fusestep, master_bits=24, moment_bits=8)
    rivals: dict[str, tuple[str, Maker, Maker]] = {
        "copy": ("plain", ours, gpu_runners.Copy),
        "compact": ("mixed", compact, ours),
    }
    if importlib.util.find_spec("flashoptim"):
        rivals["flashoptim"] = "mixed", compact, gpu_runners.FlashOptim
    else:
        print("FlashOptim is not installed, so its target is not measured", file=sys.stderr)
    found = {
        f"{key}/{model}": _speedup(f"{key}/{model}", _workloads(model)[name], first, second, rounds)
        for model in models
        for key, (name, first, second) in rivals.items()
    }
    for peer in filter(peers.__contains__, PEERS):
        for model in models:
            for name, workload in _workloads(model).items():
                _check("fusestep", ours, workload)
                _check(peer, PEERS[peer], workload)
                speedup = _speedup(f"{name}/{model}, {peer}", workload, ours, PEERS[peer], rounds)
                found[f"{name}/{model}"] = min(speedup, found.get(f"{name}/{model}", speedup))
    return {key: found[key] for key in TARGETS if key in found}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args(argv)
    verdicts = []
    for key, value in measure(args.rounds, args.models, args.peers).items():
        target = TARGETS[key]
        verdicts.append(
            Verdict(target, "Measured", value, target.is_met_by(value) if target.at_least else None)
        )
    print(f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, against {', '.join(args.peers)}\n")
    print(format_verdicts(verdicts))
    return int(any(verdict.met is False for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
