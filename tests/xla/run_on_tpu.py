"""Runs the numeric checks of the jnp path and the Pallas kernels on a TPU, where CI has only an interpreter.

Needs JAX with its TPU support, optax, pytest, hypothesis and fusestep. Further arguments go to pytest.
"""

import argparse
import sys
from pathlib import Path

import jax
import pytest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platform", default="tpu", help="where the checks must run; cpu rehearses them")
    options, for_pytest = parser.parse_known_args()
    device = jax.devices()[0]
    if device.platform != options.platform:
        return (
            f"JAX's default device is a {device.platform}, not a {options.platform}, so nothing was checked"
        )
    print(f"JAX {jax.__version__} on {device.device_kind}")
    # The suite's own settings would confine JAX to the CPU.
    return pytest.main(
        ["--noconftest", *map(str, sorted(Path(__file__).parent.glob("portable/test_*.py"))), *for_pytest]
    )


if __name__ == "__main__":
    sys.exit(main())
