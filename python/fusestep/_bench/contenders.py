"""Loads the libraries that race, and says why one cannot."""

import importlib
from collections.abc import Iterable, Mapping

from fusestep._bench.runner import Contender

# Each module has `load(threads) -> Contender`, and imports its framework only when imported itself.
MODULES = {
    "fusestep-numpy": "fusestep._bench.runners.fusestep_numpy",
    "fusestep-torch": "fusestep._bench.runners.fusestep_on_tensors",
    "fusestep-optim": "fusestep._bench.runners.fusestep_torch_class",
    "torch": "fusestep._bench.runners.torch_peer",
    "torch-stock": "fusestep._bench.runners.torch_stock_peer",
    "deepspeed": "fusestep._bench.runners.deepspeed_peer",
    "optax": "fusestep._bench.runners.optax_peer",
}


def load_contenders(
    names: Iterable[str], threads: int, modules: Mapping[str, str] = MODULES
) -> tuple[dict[str, Contender], dict[str, str]]:
    """Return the contenders that loaded, and the reason for each that did not, both by name."""
    loaded: dict[str, Contender] = {}
    missing: dict[str, str] = {}
    for name in names:
        try:
            loaded[name] = importlib.import_module(modules[name]).load(threads)
        except ModuleNotFoundError as error:
            missing[name] = f"{error.name} is not installed"
        except Exception as error:  # a failed build can raise anything
            missing[name] = f"{type(error).__name__}: {error}"
    return loaded, missing
