"""The caller's memory, in which a sleeping pool keeps its contents."""

from __future__ import annotations

import ctypes
import sys
import weakref
from typing import Any, ClassVar


class Keep:
    """A range of the host's memory, with a reference to what keeps it valid."""

    # Those that pools are using. One goes by itself with its pool.
    _claimed: ClassVar[set[weakref.ref[Keep]]] = set()

    def __init__(self, owner: object, address: int, nbytes: int) -> None:
        self._owner, self.address, self.nbytes = owner, address, nbytes

    @classmethod
    def of(cls, memory: Any) -> Keep:
        """Holds a tensor's or a buffer's bytes."""
        torch = sys.modules.get("torch")
        if torch and isinstance(memory, torch.Tensor):
            if not memory.is_cpu or memory.layout != torch.strided or not memory.is_contiguous():
                raise ValueError("keep must be a contiguous tensor on the CPU")
            # The tensor may be given another storage, and may claim more bytes than this one has.
            storage, address = memory.untyped_storage(), memory.data_ptr()
            room_bytes = storage.data_ptr() + storage.nbytes() - address if address else 0
            return cls(storage, address, max(0, min(memory.nbytes, room_bytes)))
        try:
            view = memoryview(memory)
        except (TypeError, BufferError):
            kinds = "a CPU tensor, a writable buffer or a cupool.Allocation"
            raise TypeError(f"keep must be {kinds}, not {type(memory).__name__}") from None
        if view.readonly or not view.c_contiguous or view.format == "O":
            raise ValueError("keep must be writable, contiguous and of plain data")
        # While the view lives, the buffer's owner refuses to resize or close it.
        address = ctypes.addressof(ctypes.c_char.from_buffer(view)) if view.nbytes else 0
        return cls(view, address, view.nbytes)

    @classmethod
    def is_claimed(cls, address: int, nbytes: int, besides: Keep | None = None) -> bool:
        """Whether a pool is using any of these bytes."""
        for reference in cls._claimed.copy():
            it = reference()
            if it is None or it is besides:
                continue
            if max(address, it.address) < min(address + nbytes, it.address + it.nbytes):
                return True
        return False

    def claim(self) -> Keep:
        """Takes the bytes for a pool. It looks for rivals last, so two threads cannot both win."""
        self._claimed.add(weakref.ref(self, self._claimed.discard))
        if self.is_claimed(self.address, self.nbytes, besides=self):
            self.release()
            raise ValueError("keep has another sleeping pool's contents")
        return self

    def release(self) -> None:
        """Lets go of the memory now, though a traceback may still refer to this object."""
        self._claimed.discard(weakref.ref(self))
        self._owner = None
