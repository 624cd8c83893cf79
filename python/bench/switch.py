"""Times sleeps, wakes and switches of a PyTorch model of 8 GiB, beside plain copies of as much.

It needs about 33 GiB of the host's memory. A step that can be repeated shows its median.
"""

import statistics
import time
from collections.abc import Callable

import cupool.cupy
import cupool.torch
import cupy
import torch

MIB = 1 << 20
# A layer's attention and feed-forward weights, in bytes. There are 32 layers of 256 MiB.
SIZES = [size * MIB for size in (32, 8, 8, 32, 64, 64, 48)] * 32


def seconds(step: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    cupool.torch.install()
    pool, other = cupool.torch.pool(), cupool.Pool()
    cupy.cuda.set_allocator(cupool.cupy.Allocator(other))
    rows: dict[str, list[float]] = {}

    def measure(name: str, step: Callable[[], object]) -> None:
        rows.setdefault(name, []).append(seconds(step))

    host = torch.empty(sum(SIZES), dtype=torch.uint8, pin_memory=True)
    device = torch.empty_like(host, device="cuda")
    for _ in range(3):
        measure("one pinned copy to the GPU", lambda to=device: to.copy_(host, non_blocking=True))
    del device
    torch.cuda.empty_cache()

    model = torch.nn.ParameterList(torch.rand(size // 4, device="cuda") for size in SIZES)
    model.requires_grad_(False)
    measure("the first sleep, with its pinning", lambda: pool.sleep(keep=True))
    arrays = [cupy.ones(size // 4, dtype=cupy.float32) for size in SIZES]
    other.sleep(keep=True)
    for _ in range(3):
        measure("a wake", pool.wake)
        measure("a later sleep, nothing changed", lambda: pool.sleep(keep=True))
    pool.wake()
    for _ in range(3):
        measure("a switch to CuPy, nothing changed", lambda: pool.switch_to(other))
        measure("a switch to PyTorch, nothing changed", lambda: other.switch_to(pool))
    for _ in range(3):
        for weight in model:
            weight.add_(1)
        measure("a switch to CuPy, all changed", lambda: pool.switch_to(other))
        for array in arrays:
            array += 1
        measure("a switch to PyTorch, all changed", lambda: other.switch_to(pool))
    measure('model.to("cpu")', lambda: model.to("cpu"))
    measure('model.to("cuda")', lambda: model.to("cuda"))

    medians = {name: statistics.median(times) for name, times in rows.items()}
    copy = next(iter(medians.values()))
    print(f"| {torch.cuda.get_device_name()}, 8 GiB | ms | copies |\n|---|---|---|")
    for name, median in medians.items():
        print(f"| {name} | {1000 * median:.0f} | {median / copy:.2f} |")


if __name__ == "__main__":
    main()
