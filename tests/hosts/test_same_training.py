"""A run that trains with torch.optim.AdamW trains the same with ours, under every host."""

import dataclasses
import functools

import pytest
import torch

from hosts import runs
from hosts.launching import launch
from hosts.runs import LR, MAX_NORM, OVERFLOWING_STEP, STEPS, Recipe

COMMON = ("32-true", "bf16-mixed", "16-mixed", "bf16-true")
ALL_WAYS = ("ours", "fused", "in-backward")
HOSTS = {
    "plain_loop": (COMMON, ALL_WAYS),
    "under_trainer": (COMMON, ALL_WAYS),
    "under_accelerate": (COMMON, ALL_WAYS),
    "under_lightning": ((*COMMON, "16-true", "64-true"), ALL_WAYS),
    "under_deepspeed": (COMMON[:3], ("ours",)),
}
CASES = [
    pytest.param(host, Recipe(way, precision, clips), id=f"{host}-{way}-{precision}-{'clip' * clips}")
    for host, (precisions, ways) in HOSTS.items()
    for precision in precisions
    for way in ways
    for clips in (False, True)
    if (way, precision) != ("in-backward", "16-mixed")  # GradScaler needs .grad
]


@functools.cache
def stock_run(host, recipe):
    return getattr(runs, host)(recipe)


def tolerance(recipe):
    """Each of the two runs rounds a weight below 2 three times a step, and its update some 16 times.

    An update is at most twice the rate. The two clips differ by PyTorch's 1e-6, and a host's clip of 16-bit
    gradients rounds the norm, the factor and the product. An error in the gradients enters both moments.
    """
    unit = torch.finfo(torch.float32).eps / 2
    in_gradients = 1e-6 / MAX_NORM + 4 * torch.finfo(recipe.weight_dtype).eps / 2 * bool(recipe.host_clip)
    return STEPS * (2 * 3 * 2 * unit + 2 * LR * (2 * 16 * unit + 2 * in_gradients))


def compare(host, recipe):
    # PyTorch's class keeps no masters, so 16-bit weights are held to its run in float32.
    narrow = recipe.weight_dtype.itemsize == 2
    stock = dataclasses.replace(
        recipe, optimizer="stock", precision="32-true" if narrow else recipe.precision
    )
    expected, actual = stock_run(host, stock), getattr(runs, host)(recipe)
    assert type(actual.optimizer).__module__ == "fusestep.torch"
    assert actual.rates == expected.rates and len(set(actual.rates)) >= STEPS - 1
    overflows = [recipe.precision == "16-mixed" and step == OVERFLOWING_STEP for step in range(STEPS)]
    assert actual.skips == expected.skips == overflows
    torch.testing.assert_close(actual.weights, expected.weights, rtol=0, atol=tolerance(recipe))
    # The comparison is fine enough to notice a clip that went missing, or one too many.
    other = stock_run(host, dataclasses.replace(stock, clips=not recipe.clips))
    assert (other.weights["linear.weight"] - expected.weights["linear.weight"]).abs().max() > tolerance(
        recipe
    )


@pytest.mark.parametrize("host, recipe", CASES)
def test_weights_schedules_and_skips_are_pytorch_s(host, recipe):
    if host == "under_deepspeed":
        launch(1, compare, host=host, recipe=recipe)
    else:
        compare(host, recipe)
