"""Measures what leaves the GPU, by the driver's count and not by an allocator's."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


def used_bytes() -> int:
    """What all processes hold on the card."""
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free


def freed_by(release: Callable[[], object], restore: Callable[[], object]) -> int:
    """The bytes that are off the card between the two calls.

    Other processes' allocations count too, so the calls repeat until the card ends as it began.
    That misses what comes and goes in between, so callers take the median of several results.
    """
    for _ in range(100):
        with turn():
            before = used_bytes()
            release()
            between = used_bytes()
            restore()
            if used_bytes() == before:
                return before - between
    raise AssertionError("the card's used bytes never came back to where they were")


@contextmanager
def turn() -> Iterator[None]:
    """Keeps the programs that measure the card from releasing their memory at the same time."""
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def show_children_the_runtime() -> None:
    """torch_memory_saver is preloaded, so it needs CUDA's runtime before PyTorch can load one."""
    mappings = Path("/proc/self/maps").read_text().splitlines()
    runtime = next(line.split(maxsplit=5)[-1] for line in mappings if "/libcudart.so" in line)
    folders = [os.environ.get("LD_LIBRARY_PATH"), os.path.dirname(runtime)]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
