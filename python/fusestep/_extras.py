"""Private: says which extra to install when a subpackage's framework is missing."""

import contextlib
from collections.abc import Iterator

# By extra: each module that it brings, and what to call it.
_MODULES = {
    "jax": {"jax": "jax", "jaxlib": "jaxlib", "optax": "optax"},
    "flax": {"flax": "Flax", "jax": "jax", "jaxlib": "jaxlib", "optax": "optax"},
    "keras": {"keras": "Keras"},
    "testing": {"hypothesis": "Hypothesis"},
    "torch": {"torch": "PyTorch"},
    "transformers": {"torch": "PyTorch", "transformers": "transformers"},
}


@contextlib.contextmanager
def needed_by(subpackage: str, extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _MODULES[extra]:
            raise
        message = f"{subpackage} needs {_MODULES[extra][error.name]}: pip install 'fusestep[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from None
