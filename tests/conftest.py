import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from support import backends

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
# A shell starts background jobs with Ctrl-C ignored, and children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The fixtures only choose a back end, so examples may share them.
settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
# pytest --hypothesis-profile=thorough
settings.register_profile("thorough", settings.get_profile("repeatable"), max_examples=2000)
settings.load_profile("repeatable")


@pytest.fixture(params=backends.ALL, ids=str)
def backend(request):
    """The `backend` argument: each back end, on each instruction set that this CPU has."""
    with request.param.selected() as name:
        yield name


@pytest.fixture(params=backends.COMPILED, ids=str)
def compiled_backend(request):
    """Likewise, without the reference."""
    with request.param.selected() as name:
        yield name
