"""A save writes where a load would read, keeps the old file's permissions, and says when it fails."""

import errno
import os
import stat
import struct
import subprocess
import sys
import tempfile

import numpy as np
import pytest

import fusestep as fs
from support.snapshots import refused

ACCESS_LIST, DEFAULT_LIST = "system.posix_acl_access", "system.posix_acl_default"
OWNER, USER, GROUP, MASK, OTHERS = 1, 2, 4, 0x10, 0x20


def optimizer():
    return fs.AdamW([np.ones(4, np.float32)])


@pytest.fixture
def path(tmp_path):
    optimizer().save(tmp_path / "state")
    return tmp_path / "state"


def access_list(group=0):
    """Lets the owner and user 1234 read and write."""
    rights = {OWNER: 6, USER: 6, GROUP: group, MASK: 6, OTHERS: 0}
    entries = (
        struct.pack("<HHI", tag, may, 1234 if tag == USER else 2**32 - 1) for tag, may in rights.items()
    )
    return struct.pack("<I", 2) + b"".join(entries)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def test_an_access_list_is_kept(path):
    os.setxattr(path, ACCESS_LIST, access_list())
    optimizer().save(path)
    assert os.getxattr(path, ACCESS_LIST) == access_list()


def test_only_a_new_file_takes_its_folder_s_default_list(path):
    os.setxattr(path.parent, DEFAULT_LIST, access_list())
    for target in (path, path.with_name("new")):
        optimizer().save(target)
    assert [ACCESS_LIST in os.listxattr(target) for target in (path, path.with_name("new"))] == [False, True]


def test_the_mask_of_a_list_that_cannot_be_kept_does_not_become_the_group_s_rights(path, monkeypatch):
    os.setxattr(path, ACCESS_LIST, access_list())
    monkeypatch.setattr(os, "setxattr", failing(errno.EPERM))
    optimizer().save(path)
    assert mode_of(path) == 0o600


def test_the_owner_and_group_are_kept(path):
    """Only root may give a file away. Other users can give one to any of their groups."""
    owner, group = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), max([os.getegid(), *os.getgroups()]))
    os.chown(path, owner, group)
    path.chmod(0o664)
    optimizer().save(path)
    assert (path.stat().st_uid, path.stat().st_gid, mode_of(path)) == (owner, group, 0o664)


@pytest.mark.parametrize("listed", [False, True])
def test_the_rights_of_a_group_that_cannot_be_kept_go_to_no_other(path, listed):
    path.chmod(0o664)
    if listed:
        os.setxattr(path, ACCESS_LIST, access_list(group=6))
    save = [sys.executable, "-c", f"import numpy, fusestep; fusestep.AdamW(numpy.ones(1)).save('{path}')"]
    # Only root can set up a file of a foreign group. It then saves without its right to give files away.
    kept = os.geteuid() != 0
    if not kept:
        os.chown(path, -1, 5678)
        save = ["setpriv", "--bounding-set=-chown", "--inh-caps=-chown", *save]
    subprocess.run(save, check=True)
    if listed:
        assert os.getxattr(path, ACCESS_LIST) == access_list(group=6 if kept else 0)
    else:
        assert mode_of(path) == (0o664 if kept else 0o644)


@pytest.mark.parametrize("number", [errno.EPERM, errno.ENOTSUP, errno.ENOSYS])
def test_a_file_system_without_permissions_can_be_saved_to(path, monkeypatch, number):
    path.chmod(0o600)
    for call in ("chmod", "chown", "getxattr", "setxattr", "removexattr"):
        monkeypatch.setattr(os, call, failing(number))
    (saved := optimizer()).step([np.ones(4, np.float32)])
    saved.save(path)
    (loaded := optimizer()).load(path)
    assert (loaded.steps, mode_of(path)) == (1, 0o600)


def fail_to_sync_folders(monkeypatch, number):
    sync = os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda fd: (failing(number) if stat.S_ISDIR(os.fstat(fd).st_mode) else sync)(fd)
    )


@pytest.mark.parametrize("number", [errno.EIO, errno.ENOSPC])
def test_a_failure_to_sync_the_rename_is_reported(path, monkeypatch, number):
    fail_to_sync_folders(monkeypatch, number)
    with refused(OSError, str(path), os.strerror(number), "may not outlast a crash"):
        optimizer().save(path)


def test_a_file_system_that_cannot_sync_folders_can_be_saved_to(tmp_path, monkeypatch):
    fail_to_sync_folders(monkeypatch, errno.EINVAL)
    optimizer().save(tmp_path / "state")
    assert os.listdir(tmp_path) == ["state"]


@pytest.mark.parametrize(
    "name", ["absent/../state", "state/../state", "state/.", "new/.", "loop", "to-a-folder", "to-absent", ""]
)
def test_a_path_that_load_cannot_open_is_not_saved_to(path, monkeypatch, name):
    monkeypatch.chdir(path.parent)
    for link, target in {"loop": "loop", "to-a-folder": "new/", "to-absent": "absent/../state"}.items():
        os.symlink(target, link)
    before = sorted(os.listdir()), path.stat().st_ino
    for call in (optimizer().save, optimizer().load):
        with pytest.raises(OSError) as caught:
            call(name)
        assert caught.value.filename == name
    assert (sorted(os.listdir()), path.stat().st_ino) == before


@pytest.mark.parametrize("name", ["link/../new", "link/dangling", "x" * 255], ids=lambda name: name[:15])
def test_a_load_finds_what_was_saved_under_the_same_path(tmp_path, name):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "link").symlink_to("a/b")
    (tmp_path / "a/b/dangling").symlink_to("../target")
    (saved := optimizer()).step([np.ones(4, np.float32)])
    saved.save(f"{tmp_path}/{name}")
    (loaded := optimizer()).load(f"{tmp_path}/{name}")
    assert loaded.steps == 1 and (tmp_path / "a/b/dangling").is_symlink()


@pytest.mark.parametrize("folder", ["/proc/self/fd", "/dev/fd"])
@pytest.mark.parametrize("temporary", [tempfile.TemporaryFile, tempfile.NamedTemporaryFile])
def test_an_open_descriptor_is_refused_since_a_rename_would_not_reach_it(tmp_path, folder, temporary):
    with temporary(dir=tmp_path) as file:
        before = os.listdir(tmp_path)
        with refused(OSError, "descriptor", folder):
            optimizer().save(f"{folder}/{file.fileno()}")
        assert os.listdir(tmp_path) == before
