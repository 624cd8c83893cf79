"""What the programs ask of CUDA's driver, or of the stand-in for it, behind PyTorch's back."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator

import torch

MIB = 1 << 20
library = ctypes.CDLL("libcuda.so.1")
IS_STAND_IN = hasattr(library, "standInFailKernel")


def empty(mib: float, device: int = 0) -> torch.Tensor:
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device=f"cuda:{device}")


def extent(tensor: torch.Tensor) -> range:
    """The addresses of the driver's allocation or mapping in which a tensor starts."""
    base, size, address = ctypes.c_uint64(), ctypes.c_size_t(), ctypes.c_uint64(tensor.data_ptr())
    assert library.cuMemGetAddressRange_v2(ctypes.byref(base), ctypes.byref(size), address) == 0
    return range(base.value, base.value + size.value)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether one IPC handle covers a tensor, as vLLM's all-reduce and NCCL's registration need."""
    whole, handle = extent(tensor), ctypes.create_string_buffer(64)
    has_handle = library.cuIpcGetMemHandle(handle, ctypes.c_uint64(whole.start)) == 0
    return has_handle and tensor.data_ptr() + tensor.nbytes <= whole.stop


def has_context(device: int) -> bool:
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    library.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(is_active))
    return bool(is_active.value)


def external_stream() -> torch.cuda.Stream:
    handle = ctypes.c_void_p()
    assert library.cuStreamCreate(ctypes.byref(handle), 1) == 0
    return torch.cuda.ExternalStream(handle.value)


@contextlib.contextmanager
def blocked(stream: torch.cuda.Stream) -> Iterator[threading.Event]:
    """Keeps a stream busy, as a receive whose send has yet to be launched does.

    The body would hang if it waited for the stream. So a timer frees the stream in the end, and
    sets the event that this yields.
    """
    libc, semaphore = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    gave_up = threading.Event()

    def give_up() -> None:
        gave_up.set()
        libc.sem_post(semaphore)

    libc.sem_init(semaphore, 0, 0)
    handle = ctypes.c_void_p(stream.cuda_stream)
    assert library.cuLaunchHostFunc(handle, libc.sem_wait, semaphore) == 0
    # A call that waits while it holds Python's lock stops this timer too, and the test times out.
    timer = threading.Timer(20, give_up)
    timer.start()
    try:
        yield gave_up
    finally:
        timer.cancel()
        libc.sem_post(semaphore)
        stream.synchronize()
