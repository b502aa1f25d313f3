"""Private: flat dicts of arrays as safetensors files, written atomically and read with a checksum."""

import contextlib
import errno
import os
import re
import stat
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ..kernels.tables import Array
from .entries import Format, Unread

_NUMPY_KINDS = {"F": "f", "I": "i", "U": "u"}


def _numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(bool if name == "BOOL" else f"{_NUMPY_KINDS[name[0]]}{int(name[1:]) // 8}")


def _crc(key: str, array: Array) -> int:
    return zlib.crc32(array.data, zlib.crc32(key.encode()))


def _checksum(crcs: Iterable[int]) -> str:
    """A sum, so that entries can be read in any order."""
    return f"{sum(crcs) % 2**32:08x}"


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _mode_for(target: str, scratch: str) -> int:
    """The permissions of the file that is replaced, or else those of any new file."""
    try:
        mode = os.stat(target).st_mode
    except FileNotFoundError:
        with open(scratch, "xb"):
            return stat.S_IMODE(os.stat(scratch).st_mode)
    if not stat.S_ISREG(mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "Not a regular file")
    return stat.S_IMODE(mode)


def _write(target: str, arrays: dict[str, Array], metadata: dict[str, str]) -> None:
    folder = os.path.dirname(target)
    # A whole directory, since safetensors makes temporary files of its own beside the one it is given.
    with tempfile.TemporaryDirectory(prefix=".fusestep-", dir=folder) as scratch_folder:
        scratch = os.path.join(scratch_folder, "checkpoint")
        mode = _mode_for(target, scratch)
        try:
            safetensors.numpy.save_file(arrays, scratch, metadata)
        except safetensors.SafetensorError as error:
            code = re.search(r"(?:os error|code:) (\d+)", str(error))
            raise (
                OSError(int(code[1]), os.strerror(int(code[1]))) if code else OSError(errno.EIO, str(error))
            ) from error
        _sync(scratch)
        os.chmod(scratch, mode)
        os.replace(scratch, target)
    # The file is in place, and some file systems cannot sync a directory.
    with contextlib.suppress(OSError):
        _sync(folder)


def write(path: str, entries: Mapping[str, Array], kind: Format) -> None:
    # safetensors takes any array's memory for C order.
    arrays = {key: np.asarray(array, order="C") for key, array in entries.items()}
    checksum = _checksum(_crc(key, array) for key, array in arrays.items())
    try:
        if path.endswith(os.sep):
            raise OSError(errno.EISDIR, "Not a regular file")
        _write(
            os.path.realpath(path),
            arrays,
            {"format": kind.name, "format_version": str(kind.version), "checksum": checksum},
        )
    except OSError as error:
        raise OSError(error.errno, f"cannot save the checkpoint: {error.strerror}", path) from error


class _Entries(Mapping[str, Unread]):
    """Notes the CRC of each array that is read."""

    def __init__(self, file: Any, kind: Format) -> None:
        self._file = file
        self._dtypes = {name: _numpy_dtype(name) for name in kind.dtypes}
        self._keys = dict.fromkeys(file.keys())
        self.crcs: dict[str, int] = {}

    def __getitem__(self, key: str) -> Unread:
        claim = self._file.get_slice(key)
        if (dtype := claim.get_dtype()) not in self._dtypes:
            raise ValueError(f"its {key!r} has the dtype {dtype}, which no entry may")
        return Unread(self._dtypes[dtype], tuple(claim.get_shape()), lambda: self._read(key))

    def _read(self, key: str) -> Array:
        array: Array = self._file.get_tensor(key)
        self.crcs[key] = _crc(key, array)
        return array

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


@contextlib.contextmanager
def read(path: str, kind: Format) -> Iterator[Mapping[str, Unread]]:
    """The block must read every entry; leaving it verifies them. A ValueError says what is wrong."""
    # Python's own errors for a missing or unreadable file are the ones that callers expect.
    with open(path, "rb"):
        pass
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            version = metadata.get("format_version", "")
            if metadata.get("format") != kind.name or not re.fullmatch("[0-9]{1,18}", version):
                raise ValueError(f"it is a safetensors file, but not the checkpoint of a {kind.name}")
            kind.check_version(int(version))
            entries = _Entries(file, kind)
            yield entries
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is truncated, or not a safetensors file ({error})") from error
    if _checksum(entries.crcs.values()) != metadata.get("checksum"):
        raise ValueError("it is corrupt: its contents do not match its checksum")
