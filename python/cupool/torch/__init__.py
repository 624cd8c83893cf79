"""PyTorch's CUDA memory in pools: call `install` before the first use of CUDA."""

from __future__ import annotations

import ctypes
import os
import threading
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from .._children import pass_on
from .._errors import Error
from .._native import library, unsigned
from .._pool import Pool
from .._settings import Settings, to_config
from .._startup import VARIABLE
from . import _sent, _text
from ._build import Target

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

__all__ = ["forget_receivers", "install", "pool"]

_TOO_LATE = "PyTorch has already used CUDA: call cupool.torch.install() before that"

_lock = threading.Lock()
_settings: Settings | None = None
# Whether this process has called `install`. Until then, the call may replace inherited settings.
_has_chosen = False
_pools: dict[int, Pool] = {}


class _TorchPool(Pool):
    def _counterpart(self, device: int) -> Pool:
        return pool(device)

    def _check_may_sleep(self) -> None:
        # The receiver would keep the old pages, and after the wake neither process would see the
        # other's writes.
        if held := _sent.count(self.device):
            raise ValueError(
                f"the pool cannot sleep while {held} of its tensors that were sent to another"
                " process have not been dropped there. If those processes have ended, call"
                " cupool.torch.forget_receivers()"
            )


def _let_forked_child_choose() -> None:
    global _has_chosen, _lock
    # The thread that held the lock, if any, does not exist in the child.
    _has_chosen, _lock = False, threading.Lock()


os.register_at_fork(after_in_child=_let_forked_child_choose)


def _target() -> Target:
    import torch

    if torch.version.cuda is None:
        raise Error(f"cupool needs CUDA, and PyTorch {torch.__version__} was built without it")
    return Target(Path(torch.__file__).parent, torch.__version__)


def _apply(settings: Settings) -> None:
    """Installs the allocator, or changes its settings. The caller holds the lock."""
    import torch

    global _settings
    if settings != _settings:
        if torch.cuda.is_initialized():
            raise Error(_TOO_LATE)
        library.cupool_torch_configure(to_config(settings))
    if _settings is None:
        hook = _target().load().cupool_install
        hook.restype = ctypes.c_bool
        if not hook():
            raise Error(_TOO_LATE)
        _sent.watch()
    _settings = settings


def _install_from_variable(value: str, is_required: bool) -> None:
    """Installs with the settings of the variable or the launcher, just after `import torch`."""
    import torch

    settings = _text.from_variable(value)
    # The variable also reaches a job's helpers, which may have another build of PyTorch.
    if not is_required:
        if torch.version.cuda is None:
            return
        try:
            _target()
        except Error as error:
            warnings.warn(f"{VARIABLE} is ignored: {error}", RuntimeWarning, stacklevel=1)
            return
    with _lock:
        if not _has_chosen:
            _apply(settings)


def install(**settings: Unpack[Settings]) -> None:
    """Makes cupool PyTorch's CUDA allocator for the rest of the process, and in its children.

    Each device gets a pool with these settings when it is first used. They replace all those of
    the launcher, the parent process or the variable CUPOOL_TORCH. A call with none keeps those.

    This call does not touch the GPU, so the process may still fork or choose its device. The first
    for each version of PyTorch compiles a small library, unless `python -m cupool.torch --build`
    has done so.
    """
    global _has_chosen
    settings = settings or _text.from_variable(os.environ.get(VARIABLE, ""))
    _text.check(settings)
    # This import may end in `_install_from_variable`, which takes the lock.
    import torch  # noqa: F401

    with _lock:
        if _has_chosen:
            raise Error("cupool is already installed in PyTorch")
        _apply(settings)
        _has_chosen = True
        pass_on(_text.to_variable(settings))


def forget_receivers(device: torch.device | str | int | None = None) -> None:
    """Lets the pool of `device` sleep, though tensors that it has sent were never dropped.

    PyTorch does not notice that a receiver was killed, or that a handle was never opened. A
    receiver that still lives keeps the old memory, and sees none of this process's later writes.
    """
    _sent.forget(pool(device).device)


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
