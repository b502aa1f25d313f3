"""Draws the race: in full, with each step's times and the casts."""

from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fusestep._bench.race import Row
from fusestep._bench.report import Setup

_LABELS = {
    "fusestep-numpy": "fusestep, NumPy",
    "fusestep-torch": "fusestep, PyTorch",
    "fusestep-optim": "fusestep.torch.AdamW",
    "fusestep-avx2": "fusestep, NumPy, AVX2",
    "torch": "PyTorch, tuned",
    "torch-stock": "PyTorch, stock",
    "deepspeed": "DeepSpeed, tuned",
    "optax": "optax",
    "stream": "streaming loop",
}
_CAST_COLORS = {"fusestep-numpy": "#1b5fa8", "fusestep-torch": "#5fa3e0"}
_OUR_COLORS = {**_CAST_COLORS, "fusestep-optim": "#2a9d8f", "fusestep-avx2": "#9cc3ea"}
_OTHER_COLORS = {"peer": "#9a9a9a", "ceiling": "#e3c78f"}


def _draw_step(axes: Axes, rows: Sequence[Row]) -> None:
    medians = [row.median_ms for row in rows]
    spread = [[row.median_ms - row.p20_ms for row in rows], [row.p80_ms - row.median_ms for row in rows]]
    colors = [_OUR_COLORS.get(row.runner) or _OTHER_COLORS[row.role] for row in rows]
    axes.barh([_LABELS[row.runner] for row in rows], medians, xerr=spread, color=colors, ecolor="#333333")
    for position, row in enumerate(rows):
        ours = row.role == "ours"
        speedup = f"  ({row.speedup:.2f}x)" if ours and row.speedup else ""
        text = f"  {row.median_ms:.1f}{speedup}"
        axes.text(row.p80_ms, position, text, va="center", weight="bold" if ours else "normal")
    axes.invert_yaxis()
    axes.set_xlim(0, 1.45 * max(row.p80_ms for row in rows))
    axes.set_xlabel("ms a step (lower is better)")
    axes.set_title(f"{rows[0].workload}: {rows[0].elements / 1e6:.1f} M parameters", loc="left")


def _draw_casts(axes: Axes, rows: Sequence[Row]) -> None:
    casts = list(dict.fromkeys(row.workload for row in rows))
    for offset, (runner, color) in zip((-0.2, 0.2), _CAST_COLORS.items(), strict=True):
        speedups = {row.workload: row.speedup for row in rows if row.runner == runner and row.speedup}
        positions = [casts.index(cast) + offset for cast in speedups]
        bars = axes.bar(positions, list(speedups.values()), 0.4, color=color, label=_LABELS[runner])
        axes.bar_label(bars, fmt="%.1f", fontsize="small")
    axes.axhline(1, color="#333333", linewidth=1, linestyle="--", label="Tensor.copy_")
    axes.set_xticks(range(len(casts)), [cast.replace("-to-", "\nto ") for cast in casts], fontsize="small")
    axes.set_ylabel("speed-up (higher is better)")
    axes.set_title(f"casts: {rows[0].elements / 1e6:.0f} M elements", loc="left")
    axes.margins(x=0.01, y=0.3)
    axes.legend(frameon=False, ncols=3, loc="upper right")


def draw_chart(rows: Sequence[Row], setup: Setup, path: Path) -> None:
    casts = [row for row in rows if "-to-" in row.workload]
    steps = list(dict.fromkeys(row.workload for row in rows if row not in casts))
    layout: list[Any] = [list(pair) for pair in zip_longest(steps[::2], steps[1::2], fillvalue=".")]
    if casts:
        layout.append(["casts", "casts"])
    figure = Figure(figsize=(12, 0.8 + 2.9 * len(layout)), layout="constrained")
    for name, axes in figure.subplot_mosaic(layout).items():
        axes.spines[["top", "right"]].set_visible(False)
        if name == "casts":
            _draw_casts(axes, casts)
        else:
            _draw_step(axes, [row for row in rows if row.workload == name])
    figure.suptitle(
        f"AdamW on {setup.cpu}, {setup.isa}, {setup.threads} threads\n"
        f"Median of {setup.rounds} rounds and 20th to 80th percentile; in brackets, speed vs fastest peer"
    )
    figure.savefig(path, dpi=110)
