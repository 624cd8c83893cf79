"""CuPy's memory in a pool: `cupy.cuda.set_allocator(cupool.cupy.Allocator(pool))`."""

from __future__ import annotations

import ctypes
import functools
import gc
from ctypes import c_char_p, c_void_p, py_object
from typing import Any

import cupy
from cupy_backends.cuda import stream as streams

from ._errors import Error, OutOfMemoryError
from ._native import library, unsigned
from ._pool import Pool, _on_collection, _Unique

__all__ = ["Allocator"]


def _address(function: Any) -> int | None:
    return ctypes.cast(function, c_void_p).value


def _current_stream_function() -> int:
    """The address of CuPy's C function. Python checks its signature, the capsule's name."""
    prototype = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)
    open_capsule = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    address: int = open_capsule(streams.__pyx_capi__["get_stream_ptr"], b"intptr_t (int)")
    return address


class _Pools:
    """An allocator's pool on each device, and the native object through which CuPy reaches them."""

    def __init__(self, pool: Pool) -> None:
        self.first, self.by_device = pool, {pool.device: pool}
        self.handle = library.cupool_cupy_create(
            _current_stream_function(),
            _address(ctypes.pythonapi.PyEval_SaveThread),
            _address(ctypes.pythonapi.PyEval_RestoreThread),
        )
        _on_collection(self, library.cupool_cupy_release, self.handle)

    def allocate(self, device: int, nbytes: int) -> int:
        """Lets other threads run, since it may wait for the driver or the device."""
        pool = self.by_device.get(device) or self.by_device.setdefault(
            device, self.first._counterpart(device)
        )
        stream, address = cupy.cuda.get_current_stream(device).ptr, ctypes.c_uint64()
        arguments = (self.handle, pool._handle, device, address, nbytes, stream)
        try:
            library.cupool_cupy_alloc(*arguments)
        except Error:
            # Garbage cycles may hold the memory.
            gc.collect()
            try:
                library.cupool_cupy_alloc(*arguments)
            except OutOfMemoryError as error:
                stats = pool.stats()
                raise cupy.cuda.memory.OutOfMemoryError(
                    nbytes, stats.allocated_bytes, stats.budget_bytes
                ) from error
        return address.value


# A `partial` is called from C. A `__call__` method would add about 45 ns to each allocation.
class Allocator(_Unique, functools.partial["cupy.cuda.MemoryPointer"]):
    """A CuPy allocator that takes memory from `pool`, in the order of the current stream.

    Called with a size, it allocates, or raises `cupy.cuda.memory.OutOfMemoryError`. Each other
    device gets a pool with the same settings when it is first used.
    """

    pool: Pool
    _pools: _Pools

    def __new__(cls, pool: Pool) -> Allocator:
        if not isinstance(pool, Pool):
            raise TypeError(f"pool must be a cupool.Pool, not {type(pool).__name__}")
        if pool.memory == "host":
            raise ValueError("the GPU cannot reach a pool of host memory")
        pools = _Pools(pool)
        functions = map(_address, (library.cupool_cupy_try_alloc, library.cupool_cupy_free))
        try_allocate = cupy.cuda.CFunctionAllocator(pools.handle, *functions, pools).malloc

        def allocate(nbytes: int) -> cupy.cuda.MemoryPointer:
            pointer = try_allocate(nbytes)
            if pointer.ptr or not nbytes:
                return pointer
            # The memory object frees whichever address it has when it goes.
            pointer.mem.ptr = pools.allocate(pointer.device_id, nbytes)
            return cupy.cuda.MemoryPointer(pointer.mem, 0)

        self = super().__new__(cls, allocate)
        self.pool, self._pools = pool, pools
        return self

    def record_stream(self, array: cupy.ndarray, stream: cupy.cuda.Stream) -> None:
        """Says that `stream` also uses an array, as `torch.Tensor.record_stream` does."""
        memory, handle = array.data.mem, unsigned("stream", stream.ptr)
        if pool := self._pools.by_device.get(memory.device_id):
            library.cupool_python_record_stream(pool._handle, memory.ptr, handle)
        elif memory.ptr:
            raise ValueError("the array's memory is not from this allocator's pool")

    def __repr__(self) -> str:
        return f"<cupool.cupy.Allocator of {self.pool!r}>"
