"""Passes cupool on to child processes, through the environment."""

import functools
import os
import site
import sys
from collections.abc import Callable
from pathlib import Path

from . import _startup

_PACKAGE = Path(__file__).absolute().parent


def pass_on(value: str) -> None:
    """Makes every Python process that starts from now on act on this value of the variable."""
    os.environ[_startup.VARIABLE] = value
    if not _is_pth_file_read():
        folder = str(_PACKAGE / "site")
        path = os.environ.get("PYTHONPATH")
        others = [it for it in path.split(os.pathsep) if it != folder] if path else []
        os.environ["PYTHONPATH"] = os.pathsep.join([folder, *others])
    if "multiprocessing.forkserver" in sys.modules:
        _reach_past_fork_server()


def _is_pth_file_read() -> bool:
    folders = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())
    return any(os.path.exists(os.path.join(folder, "cupool.pth")) for folder in folders)


class _Call:
    """Makes a call in the process that unpickles it."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._call


@functools.cache
def _reach_past_fork_server() -> None:
    """A fork server that is already running gives its children the environment that it began with.

    So the variable also goes in the first data that a child unpickles, before its main module runs.
    The child does not have its parent's path at that point.
    """
    from multiprocessing import spawn

    prepare = spawn.get_preparation_data

    def prepare_with_variable(name: str) -> dict[str, object]:
        value = os.environ.get(_startup.VARIABLE, "")
        calls = _Call(site.addsitedir, str(_PACKAGE.parent)), _Call(_adopt, value)
        return prepare(name) | {"cupool": calls}

    spawn.get_preparation_data = prepare_with_variable


def _adopt(value: str) -> None:
    pass_on(value)
    _startup.request(value)
