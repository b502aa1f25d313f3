"""fusestep.keras on each back end. Keras chooses one on import, so each runs keras_cases.py in a process."""

from pathlib import Path

import pytest

from support import children
from xla.jax_support import QUICK_OPTIONS

CASES = Path(__file__).with_name("keras_cases.py")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where each back end leaves a saved model, and opens those of the ones before it."""
    return tmp_path_factory.mktemp("keras")


@pytest.mark.parametrize("backend", ["jax", "torch", "numpy"])
def test_on_each_back_end(backend, folder):
    child = children.python(
        *("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", CASES),
        *("-k", "unfused or anywhere" if backend == "numpy" else "not unfused"),
        KERAS_BACKEND=backend,
        KERAS_HOME=str(folder),
        XLA_FLAGS=" ".join(f"--{name}={str(value).lower()}" for name, value in QUICK_OPTIONS.items()),
    )
    assert child.returncode == 0, child.stdout + child.stderr


@pytest.mark.parametrize(
    ("damage", "module", "words"),
    [
        ("del keras.src.optimizers.base_optimizer.BaseOptimizer._clip_gradients", "keras", "_clip_gradients"),
        ("del flax.nnx.as_pure", "flax", "nnx.as_pure"),
    ],
)
def test_a_version_that_lacks_a_hook_is_refused(damage, module, words, folder):
    code = f"import {'flax.nnx' if module == 'flax' else 'keras'}; {damage}; import fusestep.{module}"
    child = children.python("-c", code, KERAS_BACKEND="numpy", KERAS_HOME=str(folder))
    assert (
        child.stderr.splitlines()[-1].startswith(f"ImportError: fusestep.{module}") and words in child.stderr
    )
