"""Trains with each compact format beside float32 state, and plots the losses.

Usage: python bench/quality.py [--out FOLDER]

The rates are low, as in fine-tuning or at the end of a schedule. Most updates are then below half a bfloat16
spacing, which is where the formats have something to prove, and where the control loses them.
"""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parent.parent)  # makes `bench` importable as a package

import fusestep as fs
from bench.trainers import load_model
from examples.demo import text, training
from fusestep._bench.report import format_table
from fusestep.torch import AdamW

BASELINE, CONTROL = "float32 state", "nearest bfloat16"
# As master_bits and moment_bits. Each setting appears, and the two that combine them furthest.
FORMATS = {
    BASELINE: (32, 32),
    "24-bit master, 16-bit moments": (24, 16),
    "24-bit master, 8-bit moments": (24, 8),
    "no master, 16-bit moments": (16, 16),
    "no master, 8-bit moments": (16, 8),
    CONTROL: (32, 32),
}
TOLERANCE = 0.01
_STYLES: dict[str, dict[str, Any]] = {
    BASELINE: {"color": "black", "linewidth": 3},
    CONTROL: {"color": "#999999", "linestyle": "--"},
}

DEMO_SEEDS = (0, 1, 2)
DEMO = training.Settings(steps=400, seconds=math.inf, lr=2e-4, micro_batches=1, micro_batch_size=128)
MODEL, MODEL_STEPS, MODEL_LR, TOKENS, HELD_OUT_SEQUENCES = "distilbert/distilgpt2", 40, 2e-5, 64, 6
POINTS = 4

# Steps taken, and the held-out loss then.
Curve = list[tuple[int, float]]


def _is_point(step: int, steps: int, points: int) -> bool:
    return step % (steps // points) == 0


class _NearestAdamW(fs.AdamW):
    """The control: float32 moments, but weights that keep nothing beyond their nearest bfloat16."""

    def __init__(self, params: Any, **options: Any) -> None:
        super().__init__(params, **options)
        self._params = params

    def step(self, grads: Any = None, **options: Any) -> fs.StepResult:
        result = super().step(grads, **options)
        self.set_master_weights({name: param.copy() for name, param in self._params.items()})
        return result


def _train_demo(name: str, seed: int) -> Curve:
    master_bits, moment_bits = FORMATS[name]
    settings = replace(DEMO, seed=seed)
    trainer = training.Trainer(
        text.load_corpus(), settings, master_bits=master_bits, moment_bits=moment_bits, seed=seed
    )
    if name == CONTROL:
        trainer.optimizer = _NearestAdamW(
            trainer.weights, lr=trainer.optimizer.lr, **training.adamw_options(trainer.weights)
        )
    steps = enumerate(trainer.run(), start=1)
    return [(step, trainer.held_out_loss()) for step, _ in steps if _is_point(step, DEMO.steps, 2 * POINTS)]


def _sequences(content: text.Bytes, count: int) -> Iterator[torch.Tensor]:
    tokenizer = sys.modules["transformers"].AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer(" ".join(content.tobytes().decode(errors="ignore").split())).input_ids)
    for start in np.random.default_rng(0).integers(len(tokens) - TOKENS, size=count):
        yield tokens[None, start : start + TOKENS]


def _fine_tune(name: str) -> Curve:
    """As in the demo, the model computes on a float32 copy of its bfloat16 weights."""
    model, corpus = load_model(MODEL, "float32").eval(), text.load_corpus()
    copies = list(model.parameters())
    weights = [copy.detach().bfloat16() for copy in copies]
    for weight in weights:
        weight.grad = torch.empty_like(weight)
    master_bits, moment_bits = FORMATS[name]
    optimizer = AdamW(
        weights, MODEL_LR, clip_global_norm=1.0, master_bits=master_bits, moment_bits=moment_bits
    )
    held_out = torch.cat(list(_sequences(corpus.held_out, HELD_OUT_SEQUENCES)))

    def loss(tokens: torch.Tensor) -> Any:
        torch._foreach_copy_([copy.detach() for copy in copies], weights)
        return model(tokens, labels=tokens, use_cache=False).loss

    curve = []
    for step, tokens in enumerate(_sequences(corpus.training, MODEL_STEPS), start=1):
        grads: list[Any] = [weight.grad for weight in weights]
        torch._foreach_copy_(grads, torch.autograd.grad(loss(tokens), copies))
        optimizer.step()
        for entry in optimizer.state.values() if name == CONTROL else ():
            entry["residual"].zero_()
        if _is_point(step, MODEL_STEPS, POINTS):
            with torch.no_grad():
                curve.append((step, float(loss(held_out))))
    return curve


class Task(NamedTuple):
    title: str
    # A curve for each seed.
    train: Callable[[str], list[Curve]]


TASKS = {
    "demo": Task(
        f"Demo model, {len(DEMO_SEEDS)} seeds", lambda name: [_train_demo(name, seed) for seed in DEMO_SEEDS]
    ),
    "distilgpt2": Task("distilgpt2", lambda name: [_fine_tune(name)]),
}
Results = dict[str, dict[str, list[Curve]]]


def _excess(runs: dict[str, list[Curve]], name: str) -> Any:
    """Each seed's loss at each point, relative to the baseline's with the same seed."""
    return np.array(runs[name])[..., 1] / np.array(runs[BASELINE])[..., 1] - 1


def _as_expected(runs: dict[str, list[Curve]], name: str) -> bool:
    final = _excess(runs, name)[:, -1]
    return bool(np.all(final > TOLERANCE if name == CONTROL else np.abs(final) <= TOLERANCE))


def _table(results: Results) -> str:
    body = []
    for task, runs in results.items():
        for name, curves in runs.items():
            goal = f"{'over' if name == CONTROL else 'within'} {TOLERANCE:.0%}"
            verdict = "" if name == BASELINE else f"{goal}: {'met' if _as_expected(runs, name) else 'MISSED'}"
            losses = ", ".join(f"{curve[-1][1]:.4f}" for curve in curves)
            excess = ", ".join(f"{x:+.2%}" for x in _excess(runs, name)[:, -1])
            body.append([task, name, losses, "" if name == BASELINE else excess, verdict])
    return format_table(["Model", "State", "Final held-out loss", "Against float32", "Target"], body, "<<>><")


def _draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(6 * len(results), 7), layout="constrained")
    grid = figure.subplots(2, len(results), squeeze=False)
    for (task, runs), losses, excesses in zip(results.items(), *grid, strict=True):
        for name, curves in runs.items():
            steps, loss = np.mean(curves, axis=0).T
            style = _STYLES.get(name, {})
            losses.plot(steps, loss, marker=".", label=name, **style)
            excesses.plot(steps, 100 * _excess(runs, name).mean(axis=0), marker=".", **style)
        excesses.axhspan(-100 * TOLERANCE, 100 * TOLERANCE, color="#eef3f8", zorder=0)
        excesses.set_yscale("symlog", linthresh=100 * TOLERANCE)
        excesses.set(xlabel="step", ylabel="% above float32 (logarithmic outside the band)")
        losses.set(title=TASKS[task].title, ylabel="held-out loss")
    grid[0, 0].legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results", metavar="FOLDER")
    folder = parser.parse_args().out
    results: Results = {task: {} for task in TASKS}
    for task, runs in results.items():
        for name in FORMATS:
            runs[name] = TASKS[task].train(name)
            print(f"{task}, {name}: {runs[name][0][-1][1]:.4f}", file=sys.stderr)

    setup = (
        f"The demo model trains for {DEMO.steps} steps of {DEMO.micro_batch_size} windows, at a peak rate of "
        f"{DEMO.lr:g}.\ndistilgpt2 is fine-tuned for {MODEL_STEPS} steps of {TOKENS} tokens at {MODEL_LR:g}. "
        "Both have bfloat16 weights and gradients,\nand learn from Python's documentation."
    )
    report = (
        f"# Training quality of compact state\n\n{setup}\n\n{_table(results)}\n\n![Losses](quality.png)\n"
    )
    print(report)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "quality.md").write_text(report)
    (folder / "quality.json").write_text(json.dumps(results) + "\n")
    _draw(results, folder / "quality.png")
    return int(not all(_as_expected(runs, name) for runs in results.values() for name in runs))


if __name__ == "__main__":
    sys.exit(main())
