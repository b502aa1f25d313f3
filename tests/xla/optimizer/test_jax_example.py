"""The Flax example trains, and the benchmark's runners agree with the formula."""

import re
import sys

import pytest

from bench.areas import flax_step, jax_compile, jax_step
from examples import train_with_flax

pytestmark = pytest.mark.usefixtures("quick_compiler")


def test_the_flax_example_learns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_with_flax.py", "--steps", "100"])
    train_with_flax.main()
    first, *_, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first / 10


@pytest.mark.parametrize("area", [jax_step, jax_compile, flax_step], ids=lambda area: area.__name__)
def test_the_benchmark_reports_every_target_of_the_cpu(area):
    ratios = area.measure(1, shapes=((3, 4),))
    assert ratios.keys() == {name for name in area.TARGETS if "gpu" not in name}
    assert min(ratios.values()) > 0
