"""What the demo prints."""

import math
import statistics
import sys
import textwrap
import time

import numpy as np
from tqdm import tqdm

from . import model
from .race import RaceResult
from .text import printable
from .training import MAX_GRADIENT_NORM, Step, Trainer

TABLE_ROWS = 10
SAMPLE_BYTES = 320

_ROW = "{:>6} {:>8} {:>9} {:>9} {:>10} {:>9}"
_BAR = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


def show_setup(trainer: Trainer) -> None:
    corpus, settings = trainer.corpus, trainer.settings
    parameters = sum(weight.size for weight in trainer.weights.values())
    print(f"Text:   {corpus.name}, {len(corpus.training):,} bytes and {len(corpus.held_out):,} held out")
    print(f"Model:  {parameters:,} bfloat16 weights in {len(trainer.weights)} tensors")
    print(
        f"Step:   {settings.micro_batches} x {settings.micro_batch_size} examples, "
        f"global norm clipped to {MAX_GRADIENT_NORM:g}, AdamW"
    )


def show_training(trainer: Trainer) -> None:
    """Run the trainer under a progress bar, with a row of averages now and then."""
    print("\nLoss in bits a byte (guessing scores 8):")
    print(_ROW.format("step", "seconds", "training", "held out", "grad norm", "lr"))
    print(_ROW.format(0, "0.0", "", _bits(trainer.held_out_loss()), "", "").rstrip(), flush=True)
    started = time.monotonic()
    recent: list[Step] = []
    rows = done = 0
    # `disable=None` hides the bar in a log file, where the rows show the progress.
    with tqdm(total=1.0, bar_format=_BAR, leave=False, disable=None) as bar:
        for done, step in enumerate(trainer.run(), start=1):
            recent.append(step)
            bar.set_postfix_str(f"step {done}, loss {_bits(step.loss)}", refresh=False)
            bar.update(step.progress - bar.n)
            if (rows_due := int(step.progress * TABLE_ROWS)) > rows:
                bar.write(_row(done, time.monotonic() - started, recent, trainer.held_out_loss()))
                sys.stdout.flush()
                rows, recent = rows_due, []
    if done < trainer.settings.steps:
        print(f"Reached the limit of {trainer.settings.seconds:g} seconds; --seconds allows more.")


def show_sample(trainer: Trainer) -> None:
    rng = np.random.default_rng(trainer.settings.seed)
    sample = model.generate(trainer.compute_weights, trainer.corpus.training, SAMPLE_BYTES, rng)
    print("\nThe model writes:")
    for line in printable(sample).splitlines():
        for part in textwrap.wrap(line, 76):
            print(f"  | {part}")


def show_race(result: RaceResult) -> None:
    print("\nOne optimizer step (accumulate, clip, AdamW on a float32 master, cast to bfloat16):")
    print(f"  {'plain NumPy, 1 thread':<24}{result.numpy_seconds * 1e3:7.2f} ms")
    for threads, seconds in result.fusestep_seconds.items():
        label = f"fusestep, {threads} thread{'s' if threads > 1 else ''}"
        print(f"  {label:<24}{seconds * 1e3:7.2f} ms {result.numpy_seconds / seconds:6.1f}x")
    print(
        f"Medians of interleaved steps. After {result.steps}, the weights "
        f"{'agree' if result.agree else 'DISAGREE'}: at most {result.largest_difference:.1e} apart, "
        f"where rounding allows {result.bound:.1e}."
    )


def _bits(nats: float) -> str:
    return f"{nats / math.log(2):.2f}"


def _row(done: int, seconds: float, recent: list[Step], held_out_loss: float) -> str:
    loss = statistics.fmean(step.loss for step in recent)
    norm = statistics.fmean(step.grad_norm for step in recent if step.grad_norm is not None)
    lr = statistics.fmean(step.lr for step in recent)
    return _ROW.format(done, f"{seconds:.1f}", _bits(loss), _bits(held_out_loss), f"{norm:.2f}", f"{lr:.1e}")
