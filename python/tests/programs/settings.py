"""PyTorch's allocator settings and variables, by the function that the first argument names."""

import os
import sys

import torch
from reporting import report, settle
from torch import cuda

from driver import IS_STAND_IN, MIB, empty, extent, is_plain, library


def change(text: str) -> None:
    torch._C._accelerator_setAllocatorSettings(text)


def reported() -> dict[str, object]:
    return cuda.memory._snapshot()["allocator_settings"]


def private_pools() -> None:
    """Graph pools and MemPools have `cudaMalloc`'s memory, whatever ordinary tensors have."""
    sizes, graph, pool = (0.25, 1.5, 3, 8, 12, 24, 64), cuda.CUDAGraph(), cuda.MemPool()
    ordinary = empty(64)
    with cuda.graph(graph):
        captured = [empty(mib).zero_() for mib in sizes]
    cuda.memory._record_memory_history(context=None)
    mallocs = library.standInCountCudaMallocs() if IS_STAND_IN else 0
    with cuda.use_mem_pool(pool):
        pooled = [empty(mib) for mib in sizes]
    trace = cuda.memory._snapshot()["device_traces"][0]
    same = {
        "plain": [is_plain(it) for it in captured + pooled],
        # NCCL registers a MemPool's segments as it sees these entries.
        "entries": [[it["action"], it["size"] // MIB] for it in trace if "segment" in it["action"]],
        "mallocs": library.standInCountCudaMallocs() - mallocs if IS_STAND_IN else 4,
    }
    report(same, is_ordinary_plain=is_plain(ordinary))


def expandable() -> None:
    """Turns expandable segments off and on again, as RL trainers do around a transfer."""
    steps, tensors = [], []
    for text in (
        None,
        "expandable_segments:False",
        "max_split_size_mb:64",
        "expandable_segments:True",
    ):
        if text:
            change(text)
        # PyTorch would put a small tensor in a plain segment that it has, also with the setting on.
        tensors += [empty(0.5 if len(steps) < 3 else 24), empty(24)]
        steps.append([is_plain(tensors[-2]), is_plain(tensors[-1]), reported()])
    change("expandable_segments:False")
    kept = empty(3)
    _, handle, _, offset, counter, position, *_ = kept.untyped_storage()._share_cuda_()
    torch.UntypedStorage._release_ipc_counter_cuda(counter, position)
    shared = [len(handle), handle[:2].hex(), kept.data_ptr() - offset == extent(kept).start]
    del kept
    tensors.clear()
    report({"steps": steps, "shared": shared, "left": settle()})


def set_after_import() -> None:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:native,expandable_segments:False"
    same = {"plain": is_plain(empty(24))}
    change("backend:native,expandable_segments:True")
    report(same | {"later": is_plain(empty(48))})


def every_setting() -> None:
    tensors = [empty(mib) for mib in (0.1, 5, 70)]
    figures = [cuda.get_per_process_memory_fraction(), cuda.memory_allocated() >= 75 * MIB]
    try:
        tensors.append(empty(cuda.mem_get_info()[1] / MIB * 0.02))
    except torch.OutOfMemoryError:
        figures.append("refused")
    report({"figures": figures, "settings": reported()})


def no_caching() -> None:
    tensor = torch.empty(1000, dtype=torch.uint8, device="cuda")
    empty(64)
    report({"extent": len(extent(tensor)), "reserved": cuda.memory_reserved()})


def low_fraction() -> None:
    held = empty(200)
    empty(0.01), empty(64)
    cuda.set_per_process_memory_fraction(100 * MIB / cuda.mem_get_info()[1])
    report({"served": [it.nbytes for it in (held, empty(0.01), empty(64))]})


def failed_kernel() -> None:
    tensor = empty(1)
    if IS_STAND_IN:
        library.standInFailKernel(710)
    else:
        tensor[torch.tensor([2 * MIB], device="cuda")]
        assert library.cuCtxSynchronize() == 710
    try:
        empty(200)
    except torch.AcceleratorError as error:
        report({"code": error.error_code, "text": str(error).splitlines()[0]})
    sys.stdout.flush()
    os._exit(0)


def stack_of_an_unmap() -> None:
    cuda.memory._record_memory_history(stacks="python")
    empty(64)
    cuda.empty_cache()
    trace = cuda.memory._snapshot()["device_traces"][0]
    entries = [it for it in trace if it["action"] in ("segment_unmap", "segment_free")]
    report({"callers": sorted({it["frames"][0]["name"] for it in entries})})


def nccl_mem_pool() -> None:
    from torch import distributed

    device = torch.device("cuda", 0)
    rendezvous = f"file://{os.path.abspath('rendezvous')}"
    distributed.init_process_group("nccl", rendezvous, rank=0, world_size=1, device_id=device)
    backend, pool = distributed.group.WORLD._get_backend(device), cuda.MemPool()
    backend.register_mem_pool(pool)
    with cuda.use_mem_pool(pool):
        tensor = torch.ones(64 * MIB, device=device)
    distributed.all_reduce(tensor)
    total = tensor.sum().item()
    # This raises for a segment that NCCL was not told of.
    backend.deregister_mem_pool(pool)
    distributed.destroy_process_group()
    report({"total": total})


if __name__ == "__main__":
    globals()[sys.argv[1]]()
