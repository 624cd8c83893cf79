"""CuPy's memory in a pool: `cupy.cuda.set_allocator(cupool.cupy.Allocator(pool))`."""

from __future__ import annotations

import ctypes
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


class Allocator(_Unique):
    """A CuPy allocator that takes memory from `pool`, in the order of the current stream.

    Each other device gets a pool with the same settings when it is first used.
    """

    def __init__(self, pool: Pool) -> None:
        if not isinstance(pool, Pool):
            raise TypeError(f"pool must be a cupool.Pool, not {type(pool).__name__}")
        if pool.memory == "host":
            raise ValueError("the GPU cannot reach a pool of host memory")
        self.pool = pool
        self._pools = {pool.device: pool}
        self._handle = library.cupool_cupy_create(
            _current_stream_function(),
            _address(ctypes.pythonapi.PyEval_SaveThread),
            _address(ctypes.pythonapi.PyEval_RestoreThread),
        )
        _on_collection(self, library.cupool_cupy_release, self._handle)
        functions = map(_address, (library.cupool_cupy_try_alloc, library.cupool_cupy_free))
        self._try = cupy.cuda.CFunctionAllocator(self._handle, *functions, None).malloc

    def __call__(self, nbytes: int) -> cupy.cuda.MemoryPointer:
        """Allocates, or raises `cupy.cuda.memory.OutOfMemoryError`."""
        pointer = self._try(nbytes)
        if pointer.ptr or not nbytes:
            return pointer
        # The memory object frees whichever address it has when it goes.
        pointer.ptr = pointer.mem.ptr = self._allocate(pointer.device_id, nbytes)
        return pointer

    def _allocate(self, device: int, nbytes: int) -> int:
        pool = self._pools.get(device) or self._pools.setdefault(
            device, self.pool._counterpart(device)
        )
        stream, address = cupy.cuda.get_current_stream(device).ptr, ctypes.c_uint64()
        arguments = (self._handle, pool._handle, device, address, nbytes, stream)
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

    def record_stream(self, array: cupy.ndarray, stream: cupy.cuda.Stream) -> None:
        """Says that `stream` also uses an array, as `torch.Tensor.record_stream` does."""
        memory, handle = array.data.mem, unsigned("stream", stream.ptr)
        pool = self._pools.get(memory.device_id)
        if not memory.ptr:
            return
        if pool is None:
            raise ValueError("the array's memory is not from this allocator's pool")
        library.cupool_python_record_stream(pool._handle, memory.ptr, handle)
