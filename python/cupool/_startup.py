"""Installs cupool when PyTorch's import ends, in a process where CUPOOL_TORCH is on.

cupool.pth or site/sitecustomize.py calls `start` while Python starts. PyTorch is not imported then,
because the program may never need it, or may set variables that the import reads. This module
imports only what Python has loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

VARIABLE = "CUPOOL_TORCH"
OFF = ("", "0")


class _Hook:
    """A finder for `sys.meta_path`, which adds the install to the end of `import torch`."""

    def __init__(self) -> None:
        self.value = ""
        self.is_required = False
        self._is_searching = False
        self._failure: Exception | None = None

    def find_spec(self, name: str, *_: object, **__: object) -> "ModuleSpec | None":
        if name != "torch" or self._is_searching:
            return None
        from importlib.util import find_spec

        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_install(module: "ModuleType") -> None:
            # A program that catches the error and imports again must not get PyTorch alone.
            if self._failure:
                raise self._failure
            execute(module)
            try:
                self.install()
            except Exception as error:
                self._failure = error
                raise

        # Each spec has a loader of its own, and one that is only looked at is never run.
        spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec

    def install(self) -> None:
        if self.value not in OFF:
            from .torch import _install_from_variable

            _install_from_variable(self.value, self.is_required)
        if self in sys.meta_path:
            sys.meta_path.remove(self)


_hook = _Hook()


def request(value: str, is_required: bool = False) -> None:
    """Acts on `value` as the variable's once PyTorch is imported, in place of an earlier request.

    With `is_required`, a PyTorch that cupool does not support is an error.
    """
    _hook.value, _hook.is_required = value, is_required
    if "torch" in sys.modules:
        _hook.install()
    elif _hook not in sys.meta_path:
        sys.meta_path.insert(0, _hook)


def start() -> None:
    """Acts on the variable. Python may read a .pth file again, which changes nothing."""
    if _hook.value:
        return
    try:
        request(os.environ[VARIABLE])
    except Exception as error:
        # An earlier .pth file has imported PyTorch. site.py would print this error and carry on.
        print(f"cupool: {error}", file=sys.stderr, flush=True)
        os._exit(1)
