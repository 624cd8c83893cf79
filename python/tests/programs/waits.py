"""Calls that must not wait for an unrelated stream. The first argument names the function."""

import ctypes
import sys
import threading

import torch
from reporting import report
from torch import cuda

from driver import MIB, blocked, empty, external_stream, has_context, is_plain, library


def unrelated_stream() -> None:
    kept, external, pool, waited = empty(0.5), external_stream(), cuda.MemPool(), {}

    def after_record() -> None:
        for _ in range(3):
            empty(300).record_stream(external)
        empty(300)

    def in_mem_pool() -> None:
        with cuda.use_mem_pool(pool):
            empty(40)

    def lower_fraction() -> None:
        cuda.set_per_process_memory_fraction(0.001)
        cuda.set_per_process_memory_fraction(1.0)

    def on_new_streams() -> None:
        for _ in range(8):
            with cuda.stream(stream := external_stream()):
                empty(100)
            library.cuStreamDestroy_v2(ctypes.c_void_p(stream.cuda_stream))

    actions = (cuda.empty_cache, after_record, in_mem_pool, lower_fraction, on_new_streams)
    for action in actions:
        with blocked(cuda.Stream()) as gave_up:
            action()
        waited[action.__name__] = gave_up.is_set()
    report({"waited": waited, "kept": kept.nbytes})


def other_threads() -> None:
    """PyTorch's own allocator holds its lock during this wait, so this has no control."""
    kept = [empty(0.01), empty(512)]
    kept.pop()
    with blocked(cuda.Stream()) as gave_up:
        emptier = threading.Thread(target=cuda.empty_cache)
        emptier.start()
        while emptier.is_alive() and not gave_up.is_set() and len(kept) < 20_000:
            kept.append(empty(0.00001)), empty(24), cuda.memory_allocated()
        is_waiting = emptier.is_alive()
    emptier.join()
    report(
        {"waited": gave_up.is_set(), "overlapped": is_waiting}, left=cuda.memory_reserved() // MIB
    )


def other_devices_stream() -> None:
    stream = cuda.Stream(1)
    empty(40).record_stream(stream)
    with blocked(cuda.Stream(0)) as first, blocked(cuda.Stream(1)) as second:
        for _ in range(200):
            empty(40).record_stream(stream)
    with blocked(stream):
        busy = empty(40)
        busy.record_stream(stream)
        address = busy.data_ptr()
        del busy
        is_reused = empty(40).data_ptr() == address
    same = {"waited": [first.is_set(), second.is_set()], "reused": is_reused}
    report(same, reserved=cuda.max_memory_reserved() // MIB)


def one_of_two_devices() -> None:
    def is_open_to_0(tensor: torch.Tensor) -> bool:
        flags, location = ctypes.c_uint64(), (ctypes.c_int * 2)(1, 0)
        library.cuMemGetAccess(ctypes.byref(flags), location, ctypes.c_uint64(tensor.data_ptr()))
        return flags.value != 0

    cuda.set_device(1)
    tensor = empty(24, 1)
    cuda.set_per_process_memory_fraction(0.25, 0)
    same = {"fraction": cuda.get_per_process_memory_fraction(0), "plain": is_plain(tensor)}
    if cuda.get_allocator_backend() == "cupool":
        import cupool

        assert cupool.Pool().device == 1
    empty(40, 1), cuda.empty_cache(), cuda.memory_stats(0), cuda.memory_snapshot()
    same["alone"] = [has_context(0), is_open_to_0(tensor)]
    tensor.to("cuda:0")
    empty(24, 0).to("cuda:1")
    same["peers"] = [is_open_to_0(it) for it in (tensor, empty(200, 1))]
    same["limited"] = cuda.get_per_process_memory_fraction(0)
    report(same)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
