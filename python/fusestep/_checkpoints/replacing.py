"""Private: puts a new file in an old one's place, whole or not at all, and with the old one's permissions.

A signal handler may raise any exception here, even an OSError such as TimeoutError. So errors are told apart
by their number, never by their class alone.
"""

import errno
import functools
import os
import stat
import struct
from collections.abc import Callable
from typing import BinaryIO

# How a file system says that it lacks a feature, or that this user may not use it.
_NOT_AVAILABLE = {errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.ENODATA}

_ACCESS_LIST = "system.posix_acl_access"
# After a 4-byte version, each entry of the list is a tag, permissions and an id.
_LIST_ENTRY = struct.Struct("<HHI")
_OWNING_GROUP_TAG = 4


def _where_available(call: Callable[..., object], *arguments: object) -> object:
    """The call's result, with True for None. False if the file system or the user's rights rule it out."""
    try:
        result = call(*arguments)
    except OSError as error:
        if error.errno not in _NOT_AVAILABLE:
            raise
        return False
    return True if result is None else result


def _status(path: str, *, follow_symlinks: bool = True) -> os.stat_result | None:
    try:
        return os.stat(path, follow_symlinks=follow_symlinks)
    except FileNotFoundError:
        return None


def check_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.EINVAL, "Not a regular file")


def _follow_links(path: str) -> str:
    """The name that opening `path` ends at.

    os.path.realpath would not do: it turns `missing/../state`, which cannot be opened, into `state`.
    """
    while (link := _status(path, follow_symlinks=False)) and stat.S_ISLNK(link.st_mode):
        if (proc := _status("/proc/self")) and link.st_dev == proc.st_dev:
            raise OSError(errno.EINVAL, "An open descriptor cannot be replaced; give the file's own name")
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    if path.endswith(os.sep):
        raise OSError(errno.EISDIR, "Not a regular file")
    return path


def _without_group_rights(mode: int) -> int:
    """Leaves the group only what everyone else may do too."""
    return mode & ~0o070 | mode & (mode & 0o007) << 3


def _list_without_group_rights(access_list: bytes, mode: int) -> bytes:
    return access_list[:4] + b"".join(
        _LIST_ENTRY.pack(tag, rights & mode & 0o007 if tag == _OWNING_GROUP_TAG else rights, who)
        for tag, rights, who in _LIST_ENTRY.iter_unpack(access_list[4:])
    )


def _copy_permissions(target: str, old: os.stat_result, new: int) -> None:
    """Keeps what this user may set. What cannot be kept gives nobody a right that they lacked."""
    mode = stat.S_IMODE(old.st_mode)
    _where_available(os.chown, new, -1, old.st_gid)
    same_group = os.fstat(new).st_gid == old.st_gid
    # The new file may have inherited a list from its folder.
    _where_available(os.removexattr, new, _ACCESS_LIST)
    if isinstance(access_list := _where_available(os.getxattr, target, _ACCESS_LIST), bytes):
        # Beside a list, the mode's group bits are the list's mask, and not the group's rights.
        kept = access_list if same_group else _list_without_group_rights(access_list, mode)
        if not _where_available(os.setxattr, new, _ACCESS_LIST, kept):
            mode &= ~0o070
    elif not same_group:
        mode = _without_group_rights(mode)
    _where_available(os.chmod, new, mode)
    # The owner comes last, since only an owner may make the other changes.
    _where_available(os.chown, new, old.st_uid, -1)


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace(path: str, fill: Callable[[BinaryIO], None]) -> None:
    """Has `fill` write a scratch file beside the target, then syncs and renames it."""
    if old := _status(path):
        check_regular(old)
    # Absolute, in case another thread changes the working directory meanwhile.
    target = _follow_links(path if os.path.isabs(path) else os.path.join(os.getcwd(), path))
    folder = os.path.dirname(target)
    scratch = os.path.join(folder, f".fusestep-{os.urandom(8).hex()}")
    mode = _without_group_rights(old.st_mode & 0o777) if old else 0o666
    try:
        with open(scratch, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            fill(file)
            file.flush()
            if old:
                _copy_permissions(target, old, file.fileno())
            os.fsync(file.fileno())
        os.replace(scratch, target)
    except BaseException:
        # No Python function may start before the unlink, or a second signal could be handled there.
        try:
            os.unlink(scratch)
        except OSError as error:
            if error.errno is None:
                raise
        raise
    try:
        _where_available(_sync_folder, folder)
    except OSError as error:
        if error.errno is None:
            raise
        reason = f"{error.strerror} in syncing its folder, so the new file may not outlast a crash"
        raise OSError(error.errno, reason) from error
