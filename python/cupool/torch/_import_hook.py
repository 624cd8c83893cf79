"""Acts once PyTorch has been imported, and not before: a program may set its variables first."""

from __future__ import annotations

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._is_searching = action, False

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            sys.meta_path.remove(self)
            self._action()

        # Each spec has a loader of its own, and one that is only looked at is never run.
        spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


def after_import(action: Callable[[], None]) -> None:
    if "torch" in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(action))
