import pytest
from jax._src import compiler

from xla.jax_support import QUICK_OPTIONS


@pytest.fixture
def quick_compiler(request, monkeypatch):
    """XLA emits plain code, several times sooner. For tests of what a program does, not how it rounds."""
    if "stock_compiler" in request.fixturenames:
        return
    stock = compiler.get_compile_options

    def quick(*arguments, **keywords):
        options = stock(*arguments, **keywords)
        options.env_option_overrides = [*options.env_option_overrides, *QUICK_OPTIONS.items()]
        return options

    # JAX has these options for one jit or one process, but not for a block.
    monkeypatch.setattr(compiler, "get_compile_options", quick)


@pytest.fixture
def stock_compiler():
    """Overrules a file's `quick_compiler`, for a test of the very program that a user would get."""
