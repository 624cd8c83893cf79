"""The folders that keep the compiled allocator, and the checks before a file in one is loaded.

Loading a library runs its code. So only this user and root may be able to write the file, or to put
another in its place between the check and the load.
"""

import contextlib
import ctypes
import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def folders() -> Iterator[Path]:
    """The places for the cache, best first. A container's user often has no home to write in."""
    # With no home, `expanduser` leaves the "~". The XDG specification ignores relative paths too.
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            yield Path(base, "cupool")
            break
    with contextlib.suppress(FileNotFoundError):
        yield Path(tempfile.gettempdir(), f"cupool-{os.geteuid()}")


def claim(folder: Path) -> Path:
    """Makes the folder if need be, and returns a path to it that no other user can redirect.

    Raises `OSError` if another user can write in the folder, or if no library can run from it.
    """
    folder.mkdir(mode=0o755, parents=True, exist_ok=True)
    path = Path(os.path.realpath(folder))
    if os.statvfs(path).f_flag & os.ST_NOEXEC:
        raise PermissionError(f"{folder} is mounted with noexec")
    if all(_guards_entries(parent.lstat()) for parent in path.parents):
        if _is_protected(path.lstat()):
            return path
    else:
        # Another user could rename a folder on this path, as on a volume with mode 777. A path
        # through a descriptor keeps its meaning. The descriptor stays open, because stack traces
        # read the library's symbols by that path.
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        if _is_protected(os.fstat(descriptor)):
            return Path(os.path.realpath("/proc/self/fd"), str(descriptor))
        os.close(descriptor)
    raise PermissionError(f"another user can write in {folder}")


def seal(library: Path) -> None:
    """Appends the file's digest, which the dynamic loader ignores, and closes it to other users."""
    contents = library.read_bytes()
    library.write_bytes(contents + hashlib.sha256(contents).digest())
    library.chmod(0o755)


def load(library: Path) -> ctypes.CDLL | None:
    """Loads a library from a claimed folder, unless it is missing, unsafe, damaged or unfit."""
    with contextlib.suppress(OSError):
        status = library.lstat()
        if stat.S_ISREG(status.st_mode) and _is_protected(status):
            # The loader does not refuse a truncated library: the process dies of SIGBUS.
            contents = library.read_bytes()
            if hashlib.sha256(contents[:-_DIGEST_BYTES]).digest() == contents[-_DIGEST_BYTES:]:
                return ctypes.CDLL(str(library))
    return None


def _is_ours(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.geteuid())


def _is_protected(status: os.stat_result) -> bool:
    """An access control list that lets another user write shows in the group's bits."""
    return _is_ours(status) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _guards_entries(status: os.stat_result) -> bool:
    """In a sticky folder such as /tmp, others can add entries but cannot replace ours."""
    return _is_protected(status) or (_is_ours(status) and bool(status.st_mode & stat.S_ISVTX))
