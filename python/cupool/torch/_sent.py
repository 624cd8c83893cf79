"""Which of a pool's tensors another process still has, since such a pool cannot sleep.

For each tensor that it sends, PyTorch keeps a counter in a file of shared memory, and the receiver
lowers the counter to zero when it drops the tensor. PyTorch tells its allocator nothing of that. It
does return each counter's place from `_share_cuda_`, so this module wraps that method.
"""

from __future__ import annotations

import collections
import functools
import os
from pathlib import Path
from typing import Any

# The kind, in a handle's second byte, that stands for mapped pages. Plain segments do not sleep.
_PAGES = b"e"
# A file has this header, and then its counters of 64 bits.
_HEADER_BYTES = 64

# The positions of the counters that matter, by device and by file.
_counters: dict[int, dict[bytes, list[int]]] = collections.defaultdict(dict)


def _path(name: bytes) -> Path:
    return Path("/dev/shm" + os.fsdecode(name))


def watch() -> None:
    """Has PyTorch note each counter here from now on."""
    import torch

    share = torch.UntypedStorage._share_cuda_

    @functools.wraps(share)
    def share_and_note(storage: torch.UntypedStorage) -> Any:
        shared: Any = share(storage)
        device, handle, _, _, name, position, *_ = shared
        if handle and handle[1:2] == _PAGES:
            files = _counters[device]
            if name not in files:
                # PyTorch deletes a file once all its tensors have been freed.
                for gone in [it for it in list(files) if not _path(it).exists()]:
                    files.pop(gone, None)
            files.setdefault(name, []).append(position)
        return shared

    torch.UntypedStorage._share_cuda_ = share_and_note


def forget(device: int) -> None:
    """Stops counting the tensors that have been sent from a device so far."""
    _counters.pop(device, None)


def count(device: int) -> int:
    """How many of the tensors that were sent from a device's pages have not been dropped."""
    held = 0
    for name, positions in list(_counters[device].items()):
        try:
            counters = memoryview(_path(name).read_bytes())[_HEADER_BYTES:].cast("q")
        except FileNotFoundError:
            continue
        held += sum(counters[position] > 0 for position in positions)
    return held
