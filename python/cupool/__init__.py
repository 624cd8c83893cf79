"""A stream-ordered GPU memory pool.

`cupool.torch` and `cupool.cupy` put a framework's memory in a pool. Importing `cupool` itself
loads neither framework and does not touch the GPU.
"""

# Every Python process of a job imports this package at its start, for `_startup`. So this file
# imports nothing, not even `typing`, and each name is loaded when it is first used.
TYPE_CHECKING = False

__all__ = ["Allocation", "Error", "OutOfMemoryError", "Pool", "Settings", "Stats"]

if TYPE_CHECKING:
    from ._errors import Error, OutOfMemoryError
    from ._pool import Allocation, Pool, Stats
    from ._settings import Settings

    __version__: str
else:

    def __getattr__(name: str) -> object:
        if name in __all__:
            from . import _errors, _pool, _settings

            globals()[name] = (vars(_errors) | vars(_settings) | vars(_pool))[name]
            return globals()[name]
        if name == "__version__":
            import os
            import sys
            from importlib.metadata import distributions

            # site/sitecustomize.py imports this package from a folder that is not on the path.
            folders = [os.path.dirname(__path__[0]), *sys.path]
            for distribution in distributions(name="cupool", path=folders):
                return distribution.version
        raise AttributeError(f"module 'cupool' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, "__version__"})
