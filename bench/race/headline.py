"""Draws the README's chart: our step against the stock code and the best tuned peer, with their state."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

_OURS, _STOCK, _TUNED = "#1b5fa8", "#6f6f6f", "#b5b5b5"
_TITLES = {
    "plain": "float32",
    "clipped": "float32, clipped",
    "small": "1,000 small tensors, clipped",
    "mixed": "bfloat16 with a master, clipped",
    "accumulated": "the same, from four micro-batches",
}
_TUNED_NAMES = {"torch": "PyTorch", "deepspeed": "DeepSpeed", "optax": "optax"}
_SMALL_STATE = {
    "fusestep, default": _OURS,
    "fusestep, 16/16 bits": _OURS,
    "fusestep, 16/8 bits": _OURS,
    "PyTorch on bfloat16": _STOCK,
    "bitsandbytes 8-bit": _STOCK,
    "torchao 8-bit": _STOCK,
}
_LONGEST_BAR = 20  # times our own; a longer one is cut off, or the others could not be told apart


class Bar(NamedTuple):
    label: str
    color: str
    ms: float
    state_bytes: float | None


def _race_bars(rows: Sequence[Mapping[str, Any]]) -> list[Bar]:
    by_runner = {row["runner"]: row for row in rows}
    chosen = [("fusestep", _OURS, by_runner.get("fusestep-optim") or by_runner.get("fusestep-numpy"))]
    chosen.append(("stock PyTorch", _STOCK, by_runner.get("torch-stock")))
    if tuned := [row for row in rows if row["runner"] in _TUNED_NAMES]:
        best = min(tuned, key=lambda row: row["median_ms"])
        chosen.append((f"best tuned peer\n({_TUNED_NAMES[best['runner']]})", _TUNED, best))
    return [
        Bar(label, color, row["median_ms"], row.get("state_bytes")) for label, color, row in chosen if row
    ]


def _draw_panel(axes: Axes, title: str, bars: Sequence[Bar]) -> None:
    cut = [bar.ms > _LONGEST_BAR * bars[0].ms for bar in bars]
    longest = max(bar.ms for bar, is_cut in zip(bars, cut, strict=True) if not is_cut)
    lengths = [1.5 * longest if is_cut else bar.ms for bar, is_cut in zip(bars, cut, strict=True)]
    drawn = axes.barh([bar.label for bar in bars], lengths, color=[bar.color for bar in bars])
    for patch, is_cut in zip(drawn, cut, strict=True):
        patch.set_hatch("//" * is_cut)
    texts = [
        f"{bar.ms:.{int(bar.ms < 20)}f} ms"
        + ("" if bar.state_bytes is None else f", {bar.state_bytes:.2g} B")
        for bar in bars
    ]
    axes.bar_label(drawn, texts, padding=3, fontsize="small")
    axes.set_xlim(0, 1.7 * max(lengths))
    axes.set_xticks([])
    axes.tick_params(labelsize="small", length=0)
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_title(title, loc="center", fontsize="medium")


def draw_headline(race: Mapping[str, Any], small_state: Mapping[str, float] | None, path: Path) -> None:
    """`race` is the record in cpu.json, and `small_state` the values in small-state.json."""
    panels = {
        title: bars
        for workload, title in _TITLES.items()
        if (bars := _race_bars([row for row in race["rows"] if row["workload"] == workload]))
    }
    if small_state:
        panels["bfloat16, no clip, smaller model"] = [
            Bar(name, color, small_state[f"{name}: ms"], small_state[f"{name}: bytes"])
            for name, color in _SMALL_STATE.items()
        ]
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    for place, (title, bars) in enumerate(panels.items(), start=1):
        _draw_panel(figure.add_subplot(2, 3, place), title, bars)
    figure.suptitle(
        "Time of one optimizer step, and bytes of state a parameter (hatched bars are cut off)\n"
        f"{race['cpu']}, {race['isa']}, {race['threads']} threads"
    )
    figure.savefig(path, dpi=100)
