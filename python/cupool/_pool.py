"""Pools and their allocations."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from ._errors import Error
from ._keep import Keep
from ._native import current_device, library, unsigned
from ._settings import Settings, to_config

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclasses.dataclass(frozen=True)
class Stats:
    """A pool's figures: the fields of `cupool_stats` in order, and two more."""

    budget_bytes: int
    """The most memory that the pool may hold."""
    reserved_bytes: int
    """Memory held from the driver."""
    allocated_bytes: int
    """Live allocations, as rounded up."""
    requested_bytes: int
    """Live allocations, as requested."""
    pending_bytes: int
    """Freed memory that waits for queued work."""
    graph_bytes: int
    """Memory that CUDA graphs hold."""
    peak_reserved_bytes: int
    """The peak of `reserved_bytes`."""
    peak_allocated_bytes: int
    """The peak of `allocated_bytes`."""
    allocations: int
    """Allocations so far."""
    frees: int
    """Frees so far."""
    growths: int
    """Times that the pool has taken memory from the driver."""
    failures: int
    """Allocations that failed."""
    page_moves: int
    """Free pages mapped under pressure, side by side, for requests that fitted no hole."""
    sleeping_bytes: int
    """What `Pool.sleep` has given back, and a wake needs again. It is not in `reserved_bytes`."""


class _Unique:
    """Owns a native resource, so that a copy would outlive it."""

    __slots__ = ()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a cupool.{type(self).__name__} cannot be copied or pickled")


class Pool(_Unique):
    """A memory pool on one device, for any number of threads.

    Its memory goes back to the driver when the pool and all its allocations are gone. Streams are
    `cudaStream_t` handles as integers, and 0 is the default stream. A stream need only be alive
    during the call that is given it. The default `device` is the calling thread's current one.
    """

    def __init__(self, device: int | None = None, **settings: Unpack[Settings]) -> None:
        config = to_config(settings)
        device = current_device() if device is None else device
        config.device = device = unsigned("device", device, bits=31)
        self._open(library.cupool_python_create, config, device, settings)

    def _open(self, call: Callable[..., str], key: object, device: int, settings: Settings) -> None:
        """Takes over the reference that a function shaped like `cupool_python_create` gives."""
        self._handle, self._device, self._settings = ctypes.c_void_p(), device, settings
        # The memory that has the contents while it sleeps, and a lock around each change of that.
        self._keep: Keep | None = None
        self._changing = threading.Lock()
        call(self._handle, key)
        _on_collection(self, library.cupool_python_release, self._handle)

    def _counterpart(self, device: int) -> Pool:
        """A pool with the same settings on another device."""
        return Pool(device, **self._settings)

    @property
    def device(self) -> int:
        """The device's ordinal."""
        return self._device

    @property
    def memory(self) -> str:
        """The kind of memory, as in `Settings`."""
        return self._settings.get("memory", "device")

    def allocate(self, nbytes: int, stream: int = 0) -> Allocation:
        """Allocates memory, aligned to 512 bytes, for work queued on `stream` from now on."""
        nbytes, stream = unsigned("nbytes", nbytes), unsigned("stream", stream)
        address = ctypes.c_uint64()
        library.cupool_python_alloc(self._handle, address, nbytes, stream)
        return Allocation(self, address.value, nbytes)

    def forget_stream(self, stream: int) -> None:
        """Says that a stream will allocate no more, so that its free memory moves on sooner."""
        library.cupool_python_forget_stream(self._handle, unsigned("stream", stream))

    def trim(self, keep_bytes: int = 0) -> None:
        """Gives free memory back, after a wait for the device, down to `keep_bytes`."""
        library.cupool_python_trim(self._handle, unsigned("keep_bytes", keep_bytes))

    def sleep(self, keep: object) -> int:
        """Waits for the device, gives all the pool's memory back, and returns its size.

        Tensors, arrays and graphs keep their addresses, and no work may use them until `wake`.
        Meanwhile allocations raise `Error`, and frees work.

        With `keep=True` the contents go to a pinned backup that the pool keeps until `drop_backup`,
        and later sleeps copy out only what has changed. With `None` or `False` they are discarded,
        and read as zeros afterwards.

        Otherwise they go to `keep`, which should be pinned: a CPU tensor, a writable buffer, an
        `Allocation` of the host's memory, or a function that is given a size in bytes and returns
        one of those. The pool refers to it until the wake has finished, and nothing else may change
        it. If it is too small, `ValueError` says what is needed, and the pool stays awake.
        """
        self._check_may_sleep()
        needed = ctypes.c_uint64()
        if keep is None or isinstance(keep, bool):
            return self._sleep(bool(keep), needed)
        if not callable(keep):
            return self._sleep(_hold(keep), needed)
        try:
            return self._sleep(Keep(None, 0, 0), needed)
        except ValueError:
            if not needed.value:
                raise
        return self._sleep(_hold(keep(needed.value)), needed)

    def _check_may_sleep(self) -> None:
        """Raises if the framework has a reason of its own against a sleep."""

    def _sleep(self, keep: Keep | bool, needed: ctypes.c_uint64) -> int:
        given = ctypes.c_uint64()
        with self._change():
            # A switch that has failed can leave pages behind, and a second sleep gives them up.
            if self.is_asleep and (self._keep or not isinstance(keep, bool)):
                raise Error("the pool is asleep already")
            self._finish_wake()
            if keep is True:
                library.cupool_python_sleep_to_backup(self._handle, ctypes.byref(given))
                return given.value
            self._keep = keep.claim() if keep else None
            place = (keep.address, keep.nbytes) if keep else (0, 0)
            outputs = ctypes.byref(given), ctypes.byref(needed)
            library.cupool_python_sleep(self._handle, bool(keep), *place, *outputs)
        return given.value

    def keep_backup(self) -> None:
        """Pins a backup for what is in use now, so that the first sleep or switch need not."""
        with self._change():
            library.cupool_python_keep_backup(self._handle)

    def drop_backup(self) -> None:
        """Gives the backup's pinned memory back, if there is one. The pool must be awake."""
        with self._change():
            library.cupool_python_drop_backup(self._handle)

    def wake(self, *, wait: bool = True) -> None:
        """Takes new memory for a sleeping pool's addresses, and puts the contents back.

        After a failure, such as `OutOfMemoryError` on a full device, the pool is still asleep, has
        lost nothing, and can be woken later. A pool that is awake stays so.

        With `wait=False` it returns once the copies are queued. New allocations can be used at
        once, and older ones after `wait_for`. A plain `wake()` then finishes the wake.
        """
        with self._change():
            library.cupool_python_wake(self._handle, bool(wait))

    def switch_to(self, other: Pool, *, keep: bool | None = True, wait: bool = True) -> None:
        """Does `self.sleep(keep)` and `other.wake(wait=wait)`, with copies both ways at once.

        This pool may be asleep already. A failure may leave it asleep, but loses nothing that was
        to be kept, and the call can be made again.
        """
        if not isinstance(other, Pool):
            raise TypeError(f"other must be a cupool.Pool, not {type(other).__name__}")
        if keep is not None and not isinstance(keep, bool):
            raise TypeError(f"keep must be True, False or None, not {type(keep).__name__}")
        if other is self:
            raise ValueError("a pool cannot switch to itself")
        self._check_may_sleep()
        # Another thread may be switching the other way, so both take the locks in one order.
        first, second = sorted((self, other), key=id)
        with first._change(), second._change():
            self._finish_wake()
            library.cupool_python_begin_switch(self._handle, other._handle, bool(keep))
            if wait:
                other._finish_wake()

    def wait_for(self, memory: Any, stream: int | None = None) -> None:
        """Has a stream wait on the GPU until one tensor, CuPy array or `Allocation` is back.

        It is for a wake or a switch with `wait=False`, and does nothing once that has finished.
        The default stream is the framework's current one, or 0 for an `Allocation`.
        """
        address, current = _locate(memory)
        stream = unsigned("stream", current if stream is None else stream)
        library.cupool_python_wait_for_contents(self._handle, address, stream)

    def _finish_wake(self) -> None:
        """Waits for any copies that a wake has queued. The caller is inside `_change`."""
        if not self.is_asleep:
            library.cupool_python_wake(self._handle, True)
            self._release_keep()

    def _release_keep(self) -> None:
        if self._keep and not (self.is_asleep or library.cupool_python_is_waking(self._handle)):
            keep, self._keep = self._keep, None
            keep.release()

    @contextlib.contextmanager
    def _change(self) -> Iterator[None]:
        """However a call ends, the caller's memory is held just if a wake has yet to read it."""
        # This raises in a forked child, where the lock may be held for good.
        self.stats()
        with self._changing:
            try:
                yield
            finally:
                self._release_keep()

    @property
    def is_asleep(self) -> bool:
        """Whether it is asleep, falling asleep, or waking with its copies not yet queued."""
        is_asleep: bool = library.cupool_python_is_asleep(self._handle)
        return is_asleep

    def stats(self) -> Stats:
        """Reads the pool's figures."""
        figures = (ctypes.c_uint64 * len(dataclasses.fields(Stats)))()
        library.cupool_python_stats(self._handle, figures)
        return Stats(*figures)

    def reset_peaks(self) -> None:
        """Lowers each peak to its present value."""
        library.cupool_python_reset_peaks(self._handle)

    def dump(self) -> str:
        """A readable account of the pool and its streams."""
        text: str = library.cupool_python_dump(self._handle)
        return text

    def __repr__(self) -> str:
        return f"<cupool.Pool of {self.memory} memory on device {self._device}>"


class Allocation(_Unique):
    """Memory from `Pool.allocate`. It is freed by `free`, or when it is collected."""

    __slots__ = ("__weakref__", "_address", "_finalizer", "_nbytes", "_pool")

    def __init__(self, pool: Pool, address: int, nbytes: int) -> None:
        self._pool, self._address, self._nbytes = pool, address, nbytes
        self._finalizer = _on_collection(self, _free, pool, address)
        # The cycle collector would free it before the `__del__` methods of its holders have run.
        # Out of the collector's sight, it goes only with its last reference.
        ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(self))

    @property
    def address(self) -> int:
        """The first byte's address, or 0 for an empty allocation."""
        if not self._finalizer.alive:
            raise ValueError("the allocation has been freed")
        if self._pool.is_asleep:
            raise Error("the pool is asleep: wake it first")
        return self._address

    @property
    def nbytes(self) -> int:
        """The size that was asked for."""
        return self._nbytes

    def record_stream(self, stream: int) -> None:
        """Delays reuse until the work that is queued on `stream` at the free has finished."""
        stream = unsigned("stream", stream)
        library.cupool_python_record_stream(self._pool._handle, self.address, stream)

    def free(self) -> None:
        """Frees the memory, which queued work may still use. A second call does nothing."""
        if self._finalizer.alive and Keep.is_claimed(self._address, self._nbytes):
            raise ValueError("the allocation has a sleeping pool's contents: wake that pool first")
        self._finalizer()


def _hold(memory: object) -> Keep:
    if not isinstance(memory, Allocation):
        return Keep.of(memory)
    if memory._pool.memory not in ("pinned", "host"):
        raise ValueError(f"keep must be the host's memory, not {memory._pool.memory} memory")
    return Keep(memory, memory.address, memory.nbytes)


def _locate(memory: Any) -> tuple[int, int]:
    """The address of the allocation under `memory`, and its framework's current stream."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if isinstance(memory, Allocation):
        return memory.address, 0
    if torch and isinstance(memory, torch.Tensor) and memory.is_cuda:
        stream = torch.cuda.current_stream(memory.device)
        return memory.untyped_storage().data_ptr(), stream.cuda_stream
    if cupy and isinstance(memory, cupy.ndarray):
        return memory.data.mem.ptr, cupy.cuda.get_current_stream(memory.device.id).ptr
    kinds = "a CUDA tensor, a CuPy array or a cupool.Allocation"
    raise TypeError(f"memory must be {kinds}, not {type(memory).__name__}")


def _on_collection(
    owner: object, action: Callable[..., object], *arguments: object
) -> weakref.finalize[..., object]:
    """Unlike `__del__`, this keeps the arguments out of the owner's garbage cycle, so a pool
    outlives its allocations. At exit it leaves all to the driver.
    """
    finalizer = weakref.finalize(owner, action, *arguments)
    finalizer.atexit = False
    return finalizer


def _free(pool: Pool, address: int) -> None:
    library.cupool_python_free(pool._handle, address)
