"""The native library, as ctypes sees it."""

import contextlib
import ctypes
import operator
import os
from ctypes import (
    POINTER,
    c_bool,
    c_char_p,
    c_double,
    c_int,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

from ._errors import exception


class Config(ctypes.Structure):
    """`cupool_config`."""

    _fields_ = (
        ("name", c_char_p),
        ("device", c_int),
        ("memory", c_uint32),
        ("flags", c_uint32),
        ("max_allocations", c_uint32),
        ("max_streams", c_uint32),
        ("max_graphs", c_uint32),
        ("initial_bytes", c_size_t),
        ("budget_bytes", c_size_t),
        ("budget_fraction", c_double),
    )


class _Reply(ctypes.Structure):
    """The text of a failure, or of a dump."""

    _fields_ = (("status", c_int), ("text", c_char_p))


def _read(reply: int | None) -> str:
    """Takes over a function's reply, and raises it if it is a failure."""
    if reply is None:
        return ""
    fields = _Reply.from_address(reply)
    status: int = fields.status
    text: str = fields.text.decode(errors="replace")
    library.cupool_python_discard(reply)
    if status:
        raise exception(status, text)
    return text


def _load() -> ctypes.CDLL:
    library = ctypes.CDLL(str(Path(__file__).with_name("libcupool_python.so")))
    replying: dict[str, tuple[type[Any], ...]] = {
        "cupool_python_create": (POINTER(c_void_p), POINTER(Config)),
        "cupool_python_release": (c_void_p,),
        "cupool_python_alloc": (c_void_p, POINTER(c_uint64), c_size_t, c_uint64),
        "cupool_python_free": (c_void_p, c_uint64),
        "cupool_python_record_stream": (c_void_p, c_uint64, c_uint64),
        "cupool_python_forget_stream": (c_void_p, c_uint64),
        "cupool_python_trim": (c_void_p, c_uint64),
        "cupool_python_sleep": (c_void_p, c_bool, c_uint64, c_uint64, c_void_p, c_void_p),
        "cupool_python_sleep_to_backup": (c_void_p, c_void_p),
        "cupool_python_keep_backup": (c_void_p,),
        "cupool_python_drop_backup": (c_void_p,),
        "cupool_python_wake": (c_void_p, c_bool),
        "cupool_python_begin_switch": (c_void_p, c_void_p, c_bool),
        "cupool_python_wait_for_contents": (c_void_p, c_uint64, c_uint64),
        "cupool_python_stats": (c_void_p, c_void_p),
        "cupool_python_reset_peaks": (c_void_p,),
        "cupool_python_dump": (c_void_p,),
        "cupool_cupy_release": (c_void_p,),
        "cupool_cupy_alloc": (c_void_p, c_void_p, c_int, POINTER(c_uint64), c_size_t, c_uint64),
        "cupool_torch_configure": (POINTER(Config),),
        "cupool_torch_pool": (POINTER(c_void_p), c_int),
    }
    for name, arguments in replying.items():
        function = getattr(library, name)
        function.argtypes, function.restype = arguments, c_void_p
        function.errcheck = lambda reply, *_: _read(reply)
    library.cupool_python_discard.argtypes = (c_void_p,)
    library.cupool_python_discard.restype = None
    for function in library.cupool_python_is_asleep, library.cupool_python_is_waking:
        function.argtypes, function.restype = (c_void_p,), c_bool
    library.cupool_cupy_create.argtypes = (c_void_p, c_void_p, c_void_p)
    library.cupool_cupy_create.restype = c_void_p
    return library


library = _load()


def current_device() -> int:
    """The device of the calling thread's context, or 0 if it has none. This starts nothing."""
    device = c_int(0)
    # A process that has not loaded the driver has no context.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD).cuCtxGetDevice(ctypes.byref(device))
    return device.value


def unsigned(name: str, value: int, bits: int = 64, least: int = 0) -> int:
    """Checks an integer argument, which ctypes would silently wrap."""
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not least <= value < 1 << bits:
        raise ValueError(f"{name} must be from {least} to 2**{bits} - 1, not {value}")
    return value
