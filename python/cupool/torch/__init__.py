"""PyTorch's CUDA memory in pools: call `install` before the first use of CUDA."""

from __future__ import annotations

import ctypes
import functools
import multiprocessing.spawn
import site
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from .._errors import Error
from .._native import library, unsigned
from .._pool import Pool
from .._settings import Settings, to_config
from ._build import Target
from ._import_hook import after_import

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

__all__ = ["install", "pool"]

_TOO_LATE = "PyTorch has already used CUDA: call cupool.torch.install() before that"

_lock = threading.Lock()
_settings: Settings | None = None
# Whether the program has not called `install` itself, and so still may.
_is_default = True
_pools: dict[int, Pool] = {}


class _TorchPool(Pool):
    def _counterpart(self, device: int) -> Pool:
        return pool(device)


class _Call:
    """Makes a call in the process that unpickles it."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._call


def _install_by_default() -> None:
    """Installs with default settings once PyTorch is imported, unless it is too late."""

    def install_if_unused() -> None:
        import torch

        if _settings is None and not torch.cuda.is_initialized():
            _install({}, is_default=True)

    _pass_to_children()
    after_import(install_if_unused)


@functools.cache
def _pass_to_children() -> None:
    """A spawned process needs cupool to receive a tensor, and before its main module uses CUDA.

    The first thing that it unpickles is this data, and it does not have its parent's path yet.
    """
    prepare = multiprocessing.spawn.get_preparation_data
    calls = _Call(site.addsitedir, str(Path(__file__).parents[2])), _Call(_install_by_default)
    multiprocessing.spawn.get_preparation_data = lambda name: prepare(name) | {"cupool": calls}


def _target() -> Target:
    import torch

    if torch.version.cuda is None:
        raise Error(f"cupool needs CUDA, and PyTorch {torch.__version__} was built without it")
    return Target(Path(torch.__file__).parent, torch.__version__)


def _install(settings: Settings, is_default: bool) -> None:
    import torch

    global _settings, _is_default
    config = to_config(settings)
    if settings.get("memory") in ("host", "pinned"):
        raise ValueError('CUDA tensors need "device", "device_plain" or "managed" memory')
    with _lock:
        if not _is_default:
            raise Error("cupool is already installed in PyTorch")
        if settings != _settings:
            if torch.cuda.is_initialized():
                raise Error(_TOO_LATE)
            library.cupool_torch_configure(config)
        if _settings is None:
            hook = _target().load().cupool_install
            hook.restype = ctypes.c_bool
            if not hook():
                raise Error(_TOO_LATE)
            _pass_to_children()
        _settings, _is_default = settings, is_default


def install(**settings: Unpack[Settings]) -> None:
    """Makes cupool PyTorch's CUDA allocator for the rest of the process.

    Each device gets a pool with these settings when it is first used. This call does not touch
    the GPU, so the process may still fork or choose its device. The first for each version of
    PyTorch compiles a small library, unless `python -m cupool.torch --build` has done so.

    A process that `multiprocessing` spawns has cupool too, with default settings until it makes
    this call itself.
    """
    _install(settings, is_default=False)


def pool(device: torch.device | str | int | None = None) -> Pool:
    """The pool behind the tensors of `device`, by default the current one. CuPy can share it."""
    import torch

    if _settings is None:
        raise Error("call cupool.torch.install() first")
    ordinal = unsigned("device", torch.cuda._get_device_index(device, optional=True), bits=31)
    with _lock:
        if ordinal not in _pools:
            opened = _TorchPool.__new__(_TorchPool)
            opened._open(library.cupool_torch_pool, ordinal, ordinal, _settings)
            _pools[ordinal] = opened
        return _pools[ordinal]
