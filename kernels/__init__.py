"""Private: the stateless back ends, behind the protocol in `protocol`, and the choice among them."""

from .native import NativeBackend
from .protocol import Backend
from .reference_backend import ReferenceBackend

BACKENDS: dict[str, Backend] = {"c": NativeBackend(), "reference": ReferenceBackend()}
UNAVAILABLE = {"numba": "not part of this version"}


def select_backend(name: str | None) -> Backend:
    if name is None:
        return BACKENDS["c"]
    if isinstance(name, str) and name in BACKENDS:
        return BACKENDS[name]
    if isinstance(name, str) and name in UNAVAILABLE:
        raise RuntimeError(f"backend {name!r} is unavailable: {UNAVAILABLE[name]}")
    raise ValueError(f"backend must be None or one of {sorted([*BACKENDS, *UNAVAILABLE])}, not {name!r}")
