"""The exceptions, and the statuses of cupool.h that raise them."""

_INVALID_ARGUMENT = 2
_UNKNOWN_ADDRESS = 3
_OUT_OF_MEMORY = 4
_PENDING = 5


class Error(RuntimeError):
    """A pool or the driver refused a call."""


class OutOfMemoryError(Error, MemoryError):
    """The budget or the device has no room. The pool remains usable."""


def exception(status: int, text: str) -> Exception:
    """The exception for a `cupool_status` other than success."""
    if status in (_INVALID_ARGUMENT, _UNKNOWN_ADDRESS):
        return ValueError(text)
    if status in (_OUT_OF_MEMORY, _PENDING):
        return OutOfMemoryError(text)
    return Error(text)
