"""Private: flat dicts of arrays as safetensors files with a checksum, written and read an entry at a time."""

import contextlib
import functools
import io
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from ..kernels.tables import Array
from . import header, replacing
from .entries import Format, Unread

_Restored = TypeVar("_Restored")

# Small enough to stay in the cache between the copy and its checksum.
_PIECE_BYTES = 1 << 18
# A reason may quote a name from the file, which can be of any length.
_LONGEST_REASON = 800


class Contents(NamedTuple):
    """An open checkpoint whose header has been checked."""

    entries: Mapping[str, Unread]
    # Text that is stored beside the entries, and covered by the checksum. Empty if there is none.
    names: str


@contextlib.contextmanager
def errors_naming(verb: str, path: str) -> Iterator[None]:
    """Goes around a whole save or load, so that every failure names the path."""
    try:
        yield
    except OSError as error:
        if error.errno is None:  # a signal handler's, such as TimeoutError
            raise
        raise OSError(error.errno, f"cannot {verb} the checkpoint: {error.strerror}", path) from error
    except MemoryError as error:
        raise MemoryError(f"cannot {verb} {path}: there is not enough memory") from error
    except ValueError as error:
        if type(error) is not ValueError:
            raise
        reason = str(error)
        cut = "..." if len(reason) > _LONGEST_REASON else ""
        raise ValueError(f"cannot {verb} {path}: {reason[:_LONGEST_REASON]}{cut}") from None


def _checksum(crcs: Iterable[int], names: str) -> str:
    """A sum, so that entries can be read in any order. The CRC of no names is zero."""
    return f"{(sum(crcs) + zlib.crc32(names.encode())) % 2**32:08x}"


def _write_entry(file: BinaryIO, key: str, entry: Array | Unread) -> int:
    """Returns its CRC. Each piece is copied first, so the CRC is that of the very bytes in the file."""
    array = entry.read() if isinstance(entry, Unread) else entry
    crc = zlib.crc32(key.encode())
    piece: Any
    for piece in np.nditer(
        array,
        ["external_loop", "buffered", "zerosize_ok"],
        order="C",
        buffersize=_PIECE_BYTES // array.itemsize,
    ):
        copy = np.array(piece).data
        crc = zlib.crc32(copy, crc)
        file.write(copy)
    return crc


def write(path: str, entries: Mapping[str, Array | Unread], kind: Format, names: str = "") -> None:
    """Arrays may have any layout. An `Unread` entry is read when its turn comes, and then dropped."""
    extents, filled = {}, 0
    # With the widest dtypes first, every entry is aligned.
    for key, entry in sorted(entries.items(), key=lambda item: -item[1].dtype.itemsize):
        extents[key] = extent = header.Extent(entry.dtype, entry.shape, filled)
        filled = extent.end
    blank = "?" * 8
    metadata = {"checksum": blank, "format": kind.name, "format_version": str(kind.version)}
    start = header.encode(metadata | ({"names": names} if names else {}), extents)

    def fill(file: BinaryIO) -> None:
        file.write(start)
        checksum = _checksum([_write_entry(file, key, entries[key]) for key in extents], names)
        file.seek(start.index(blank.encode()))
        file.write(checksum.encode())

    replacing.replace(path, fill)


def _read_bytes(file: io.FileIO, offset: int, target: memoryview) -> None:
    file.seek(offset)
    while target.nbytes:
        if not (count := file.readinto(target)):
            raise header.malformed("it ends too soon")
        target = target[count:]


def _read_header(file: io.FileIO, file_bytes: int, longest: int) -> bytes:
    _read_bytes(file, 0, memoryview(prefix := bytearray(header.LENGTH_BYTES)))
    length = int.from_bytes(prefix, "little")
    if length > file_bytes - header.LENGTH_BYTES:
        raise header.malformed("its header would be longer than the file")
    if length > longest:
        raise ValueError(
            f"its header takes {length:,} bytes, but the limit for these parameters is {longest:,}"
        )
    _read_bytes(file, header.LENGTH_BYTES, memoryview(text := bytearray(length)))
    return bytes(text)


def _check_format(metadata: Mapping[str, str], kind: Format) -> None:
    version = metadata.get("format_version", "")
    if (found := metadata.get("format", "")) != kind.name and found.startswith("fusestep."):
        raise ValueError(f"it is the checkpoint of a {found[:200]}, and not the checkpoint of a {kind.name}")
    if found != kind.name or not re.fullmatch("[0-9]{1,18}", version):
        raise ValueError(f"it is a safetensors file, but not the checkpoint of a {kind.name}")
    kind.check_version(int(version))


def _open_without_waiting(path: str, flags: int) -> int:
    """Opening a FIFO would otherwise wait for a writer."""
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY)


def read(
    path: str, kind: Format, parameters: Iterable[str], restore: Callable[[Contents], _Restored]
) -> _Restored:
    """Returns what `restore` makes of the file, once the checksum has been verified.

    `restore` must read every entry, and change nothing that a user can see. `parameters` are the names of
    the tensors that the file should be for, which limit the size of its header.
    """
    with io.FileIO(path, opener=_open_without_waiting) as file:
        replacing.check_regular(status := os.fstat(file.fileno()))
        text = _read_header(file, status.st_size, header.longest_for(parameters))
        metadata, fields = header.decode(text)
        _check_format(metadata, kind)
        data_start = header.LENGTH_BYTES + len(text)
        extents = header.find_extents(fields, kind.dtypes, status.st_size - data_start)
        del text, fields
        crcs = {}

        def read_entry(key: str) -> Array:
            array = np.empty(extents[key].shape, extents[key].dtype)
            content = array.reshape(-1).view(np.uint8).data
            _read_bytes(file, data_start + extents[key].start, content)
            crcs[key] = zlib.crc32(content, zlib.crc32(key.encode()))
            return array

        entries = {
            key: Unread(extent.dtype, extent.shape, functools.partial(read_entry, key))
            for key, extent in extents.items()
        }
        names = metadata.get("names", "")
        restored = restore(Contents(entries, names))
    if _checksum(crcs.values(), names) != metadata.get("checksum"):
        raise ValueError("it is corrupt: its contents do not match its checksum")
    return restored
