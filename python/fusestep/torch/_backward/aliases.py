"""Private: finds the other tensors over a parameter's memory, such as one that `detach` made earlier.

PyTorch counts the users of a storage but does not list them, so they are looked for among all of Python's
objects. That takes tens of milliseconds, and is done again only when a storage's users have changed.
"""

import gc
import weakref
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from .._plain import unwrapped
from .._sharding import is_dtensor

# The parameter, and the Python object that stands for its storage.
_USERS_WITHOUT_ALIASES = 2


def innermost(tensor: Any) -> Any:
    """As `plain`, but it makes no view and waits for no collective."""
    return unwrapped(tensor._local_tensor if is_dtensor(tensor) else tensor)


def _storage_of(tensor: torch.Tensor) -> int:
    is_strided = torch._C._has_storage(tensor) and not tensor.is_nested
    return torch._C._storage_address(tensor) if is_strided else 0  # type: ignore[attr-defined]


def _extent(tensor: torch.Tensor) -> tuple[int, int, int]:
    """The storage, with the first byte of it that the tensor reaches and the byte after the last."""
    first = int(tensor.storage_offset())
    last = first + sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return _storage_of(tensor), first * tensor.itemsize, (last + 1) * tensor.itemsize


def _search(params: Collection[torch.Tensor]) -> dict[torch.Tensor, list[weakref.ref[torch.Tensor]]]:
    storages = {_storage_of(innermost(param)) for param in params} - {0}
    own = {id(tensor) for param in params for tensor in (param, innermost(param))}
    # isinstance would wake lazy proxies, by asking for their `__class__`.
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    others = [each for each in tensors if id(each) not in own and _storage_of(innermost(each)) in storages]
    storage, start, stop = np.array([_extent(innermost(each)) for each in others], np.int64).reshape(-1, 3).T
    found = {}
    for param in params:
        its_storage, its_start, its_stop = _extent(innermost(param))
        overlapping = (storage == its_storage) & (start < its_stop) & (stop > its_start)
        found[param] = [weakref.ref(others[index]) for index in np.flatnonzero(overlapping)]
    return found


class Aliases:
    def __init__(self) -> None:
        self._found: dict[torch.Tensor, list[weakref.ref[torch.Tensor]]] = {}
        self._users: dict[torch.Tensor, int] = {}
        self._searched_in_this_step = False

    def of(self, param: torch.Tensor, storage: Any, params: Collection[torch.Tensor]) -> list[torch.Tensor]:
        """The aliases of `param`, whose values are in `storage`. One search serves all of `params`."""
        if (users := torch._C._storage_Use_Count(storage._cdata)) <= _USERS_WITHOUT_ALIASES:
            return []
        changed = users != self._users.get(param) or any(
            (alias := ref()) is None or _storage_of(innermost(alias)) != storage._cdata
            for ref in self._found.get(param, ())
        )
        if changed and not self._searched_in_this_step:
            with torch._C.DisableTorchFunction():
                self._found = _search(params)
            self._users = {each: count for each, count in self._users.items() if each in self._found}
            self._searched_in_this_step = True
        self._users[param] = users
        return [alias for ref in self._found.get(param, ()) if (alias := ref()) is not None]

    def end_step(self) -> None:
        self._searched_in_this_step = False
