"""Private: the stateless back ends, behind the protocol in `protocol`."""

from .native import NativeBackend
from .protocol import Backend
from .reference_backend import ReferenceBackend

BACKENDS: dict[str, Backend] = {"c": NativeBackend(), "reference": ReferenceBackend()}
