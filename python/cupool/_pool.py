"""Pools and their allocations."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NoReturn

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

        The contents go to `keep`, which should be pinned: a CPU tensor, a writable buffer, an
        `Allocation` of the host's memory, or a function that is given a size in bytes and returns
        one of those. The pool refers to it until it is awake, and nothing else may change it. If it
        is too small, `ValueError` says what is needed, and the pool stays awake. With `None` the
        contents are discarded, and read as zeros afterwards.
        """
        needed = ctypes.c_uint64()
        if not callable(keep):
            return self._sleep(None if keep is None else _hold(keep), needed)
        try:
            return self._sleep(Keep(None, 0, 0), needed)
        except ValueError:
            if not needed.value:
                raise
        return self._sleep(_hold(keep(needed.value)), needed)

    def _sleep(self, keep: Keep | None, needed: ctypes.c_uint64) -> int:
        given, place = ctypes.c_uint64(), (keep.address, keep.nbytes) if keep else (0, 0)
        with self._change():
            if self.is_asleep:
                raise Error("the pool is asleep already")
            self._keep = keep.claim() if keep else None
            outputs = ctypes.byref(given), ctypes.byref(needed)
            library.cupool_python_sleep(self._handle, keep is not None, *place, *outputs)
        return given.value

    def wake(self) -> None:
        """Takes new memory for a sleeping pool's addresses, and puts the contents back.

        After a failure, such as `OutOfMemoryError` on a full device, the pool is still asleep, has
        lost nothing, and can be woken later. A pool that is awake stays so.
        """
        with self._change():
            library.cupool_python_wake(self._handle)

    @contextlib.contextmanager
    def _change(self) -> Iterator[None]:
        """However a sleep or a wake ends, the caller's memory is held just if the pool sleeps."""
        # This raises in a forked child, where the lock may be held for good.
        self.stats()
        with self._changing:
            try:
                yield
            finally:
                if self._keep and not self.is_asleep:
                    keep, self._keep = self._keep, None
                    keep.release()

    @property
    def is_asleep(self) -> bool:
        """Whether it is asleep, falling asleep or waking."""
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
