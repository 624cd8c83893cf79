"""Each part of the allocator's interface, by the function that the first argument names.

None needs a kernel's result, so all run on the stand-in for CUDA too.
"""

import contextlib
import ctypes
import gc
import os
import pickle
import sys
from collections.abc import Callable

import torch
import torch.multiprocessing as multiprocessing
from reporting import report, settle
from torch import Tensor, accelerator, cuda
from torch.cuda import _memory_viz

MIB = 1 << 20


def empty(mib: float, device: str = "cuda") -> Tensor:
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device=device)


def pattern(mib: float, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (int(mib * MIB),), dtype=torch.uint8, generator=generator)


def fits(mib: float) -> bool:
    with contextlib.suppress(torch.OutOfMemoryError):
        return empty(mib) is not None
    return False


def refusal(call: Callable[[], object]) -> str:
    try:
        call()
    except RuntimeError as error:
        return str(error)
    return ""


def cap(mib: float) -> None:
    cuda.set_per_process_memory_fraction(mib * MIB / cuda.mem_get_info()[1])


def exact_figures(stats: dict[str, int]) -> dict[str, int]:
    """Those that do not depend on how an allocator rounds and places blocks."""
    names = ("requested_bytes.", "allocation.", "active.", "num_ooms")
    return {name: value for name, value in stats.items() if name.startswith(names)}


def scatter(mib: int) -> list[Tensor]:
    """Fills so much memory, and frees every other block of it."""
    return [empty(16) for _ in range(mib // 16)][::2]


def statistics() -> None:
    cuda.init()
    steps = []

    def note() -> None:
        stats = cuda.memory_stats()
        assert accelerator.memory_stats().items() <= stats.items()
        assert accelerator.memory_allocated() == cuda.memory_allocated()
        assert accelerator.max_memory_reserved() == cuda.max_memory_reserved()
        for kind in ("all", "small_pool", "large_pool"):
            names = ("allocated_bytes", "active_bytes", "reserved_bytes")
            figures = [stats[f"{name}.{kind}.current"] for name in names]
            assert figures == sorted(figures), figures
        segments = cuda.memory_snapshot()
        assert sum(it["total_size"] for it in segments) == cuda.memory_reserved()
        assert sum(it["allocated_size"] for it in segments) == cuda.memory_allocated()
        steps.append(exact_figures(stats))

    note()
    tensors = [empty(mib) for mib in (0, 0.001, 0.3, 1, 1.001, 7, 30.5)]
    note()
    side = cuda.Stream()
    tensors[-1].record_stream(side)
    del tensors[2::2]
    note()
    cuda.synchronize()
    tensors.append(empty(40))
    note()
    for reset in (cuda.reset_peak_memory_stats, accelerator.reset_accumulated_memory_stats):
        tensors.pop()
        reset()
        note()
    raw = [cuda.caching_allocator_alloc(nbytes, stream=side) for nbytes in (0, 1000)]
    note()
    for address in raw:
        cuda.caching_allocator_delete(address)
    twice = refusal(lambda: cuda.caching_allocator_delete(raw[1]))
    tensors.clear()
    accelerator.empty_cache()
    note()
    same = {"steps": steps, "names": list(cuda.memory_stats()), "empty": raw[0]}
    same["summary"] = [line for line in cuda.memory_summary().splitlines() if "Requested" in line]
    same["reserved"] = cuda.memory_reserved()
    report(same, errors=[twice, refusal(lambda: torch._C._cuda_memoryStats(100))])


def uncached() -> None:
    cached = empty(4)
    cuda.memory.caching_allocator_enable(False)
    plain = pattern(3, 1).cuda()
    allocated = cuda.memory_allocated()
    del cached
    cuda.memory.caching_allocator_enable(True)
    assert torch.equal(plain.cpu(), pattern(3, 1))
    del plain
    report({"allocated": [allocated, cuda.memory_allocated()]})


def fraction() -> None:
    seen, held = [], empty(200)
    torch._C._cuda_attach_out_of_memory_observer(
        lambda *figures: seen.append([*figures[:3], cuda.memory_stats()["num_ooms"]])
    )
    outcomes = [cuda.get_per_process_memory_fraction(), fits(600)]
    cuda.empty_cache()
    cap(512)
    outcomes += [round(cuda.get_per_process_memory_fraction(), 6), fits(300), fits(310), fits(400)]
    message = refusal(lambda: empty(400))
    cap(100)
    outcomes += [fits(40), fits(400)]
    cuda.set_per_process_memory_fraction(1.0)
    outcomes += [fits(600), fits(1 << 30), held.nbytes]
    seen = [[*figures[:2], round(figures[2] / MIB), figures[3]] for figures in seen]
    report({"outcomes": outcomes, "seen": seen, "message": message[:48]})


def profiler() -> None:
    before = empty(2)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        kept = [empty(mib) for mib in (0.5, 4, 32)][1:]
        del before, kept
    rows = {row.key: row.self_device_memory_usage for row in profile.key_averages()}
    report({name: rows[name] for name in ("aten::empty", "[memory]")})


def undo_as_the_viewer_does(snapshot: dict) -> int:
    """Plays a history backward as PyTorch's viewer does, and returns the peak of reserved bytes."""
    segments = [[it["address"], it["total_size"], it["stream"]] for it in snapshot["segments"]]
    blocks = (block for it in snapshot["segments"] for block in it["blocks"])
    active, peak = {block["address"] for block in blocks if block["state"] != "inactive"}, 0
    for event in reversed(snapshot["device_traces"][0]):
        action, address, size = event["action"], event.get("addr"), event["size"]
        if action == "alloc":
            active.remove(address)
        elif action == "free_completed":
            active.add(address)
        elif action in ("segment_alloc", "segment_map"):
            (around,) = [it for it in segments if it[0] <= address <= it[0] + it[1] - size]
            start, total, stream = segments.pop(segments.index(around))
            rest = [start, address - start], [address + size, start + total - address - size]
            segments += [[*part, stream] for part in rest if part[1]]
        elif action in ("segment_free", "segment_unmap"):
            for it in [it for it in segments if it[2] == event["stream"]]:
                if action == "segment_unmap" and (
                    sum(it[:2]) == address or it[0] == address + size
                ):
                    address, size = min(address, it[0]), size + it[1]
                    segments.remove(it)
            segments.append([address, size, event["stream"]])
        assert all(any(0 <= block - it[0] < it[1] for it in segments) for block in active), event
        peak = max(peak, sum(it[1] for it in segments))
    assert not segments and not active
    return peak


def history() -> None:
    cuda.memory._record_memory_history(stacks="python")
    cap(300)
    with torch.profiler.record_function("## scatter ##"):
        kept = scatter(256)
    cuda.memory._set_memory_metadata("large")
    kept.append(empty(100))
    cuda.memory._set_memory_metadata("")
    kept[0].record_stream(cuda.Stream())
    assert not fits(100)
    del kept[0], kept[-1]
    with cuda.stream(cuda.Stream()):
        kept += [empty(50), empty(0.5)]
    cap(400)
    pool = cuda.MemPool()
    with cuda.use_mem_pool(pool):
        kept.append(empty(30))
    cuda.memory._dump_snapshot("history.pickle")
    with open("history.pickle", "rb") as file:
        snapshot = pickle.load(file)
    assert undo_as_the_viewer_does(snapshot) == cuda.max_memory_reserved()
    for show in (_memory_viz.segsum, _memory_viz.trace, _memory_viz.trace_plot):
        assert show(snapshot)
    if cuda.get_allocator_backend() == "cupool":
        trace = snapshot["device_traces"][0]
        marked = [it for it in trace if it["user_metadata"] == "cupool: private pool"]
        assert [(it["action"], it["addr"], it["size"]) for it in marked] == [
            ("segment_alloc", it["address"], it["total_size"]) for it in pool.snapshot()
        ]

    def place(entry: dict) -> list[object]:
        return [[frame["name"], frame["line"]] for frame in entry["frames"][:2]]

    blocks = [block for it in snapshot["segments"] for block in it["blocks"]]
    live = [[it["requested_size"], place(it)] for it in blocks if it["state"] == "active_allocated"]
    same = {
        "live": sorted(live),
        "events": [
            [it["action"], it["size"], place(it), it["user_metadata"]]
            for it in snapshot["device_traces"][0]
            if it["action"] in ("alloc", "free_requested", "oom")
        ],
        "annotations": [[it["name"], it["stage"]] for it in snapshot["external_annotations"]],
    }
    cuda.memory._record_memory_history(
        max_entries=3, skip_actions=["free_completed"], clear_history=True
    )
    assert all(fits(0.001 * n) for n in range(1, 5))
    same["last"] = [
        [it["action"], it["size"]] for it in cuda.memory._snapshot()["device_traces"][0]
    ]
    cuda.memory._record_memory_history(None)
    same["stopped"] = cuda.memory._snapshot()["device_traces"][0]
    report(same)


def mem_pool() -> None:
    pool, same = cuda.MemPool(), {}
    with cuda.use_mem_pool(pool):
        same["uses"] = [pool.use_count()]
        first, kept = empty(64), pattern(0.25, 1).cuda()
        address = first.data_ptr()
        del first
        same["reused"] = empty(48).data_ptr() == address
    same["uses"].append(pool.use_count())
    same["kept"] = settle() // MIB
    same["apart"] = not 0 <= empty(48).data_ptr() - address < 64 * MIB
    same["segments"] = sorted((it["total_size"], it["requested_size"]) for it in pool.snapshot())
    del pool
    same["left"] = settle() // MIB
    assert torch.equal(kept.cpu(), pattern(0.25, 1))
    del kept

    whole, spare = cuda.MemPool(no_split=True), cuda.MemPool(use_on_oom=True)
    for pool in (whole, spare):
        with cuda.use_mem_pool(pool):
            empty(64)
    with cuda.use_mem_pool(whole):
        small = empty(30)
    same["unsplit"] = cuda.memory_allocated() // MIB
    cap(settle() / MIB + 8)
    same["spare"] = [fits(60), fits(70)]
    del pool, whole, spare, small
    same["end"] = settle()
    report(same)


def callers_allocator() -> None:
    driver, calls, sizes = ctypes.CDLL("libcuda.so.1"), [], {}
    arguments = (ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)

    @ctypes.CFUNCTYPE(ctypes.c_void_p, *arguments)
    def allocate(nbytes: int, _device: int, _stream: int) -> int | None:
        address = ctypes.c_void_p()
        # An allocator that is written in Python may use PyTorch, as vLLM's does.
        if cuda.memory_allocated() + nbytes < 200 * MIB:
            assert driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(nbytes)) == 0
            sizes[address.value] = nbytes
            calls.append(nbytes // MIB)
        return address.value

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, *arguments)
    def free(address: int, *_: int) -> None:
        calls.append(-sizes.pop(address) // MIB)
        assert driver.cuMemFree_v2(ctypes.c_void_p(address)) == 0

    functions = (ctypes.cast(function, ctypes.c_void_p).value for function in (allocate, free))
    allocator = torch._C._cuda_customAllocator(*functions)
    cuda.init()
    pool, graph = cuda.MemPool(allocator), cuda.CUDAGraph()
    with cuda.use_mem_pool(pool):
        tensors = [pattern(mib, 1).cuda() for mib in (0.1, 0.2, 3, 4, 31)]
        same = {"fits": fits(300)}
    same["segments"] = {it["address"]: it["total_size"] for it in pool.snapshot()} == sizes
    same["reserved"] = settle() // MIB
    assert all(torch.equal(it.cpu(), pattern(it.nbytes / MIB, 1)) for it in tensors)
    with cuda.graph(graph, pool=pool.id):
        tensors.append(empty(12).fill_(1))
    same["asked"] = list(calls)
    tensors.clear()
    del graph, pool
    report(same | {"left": settle() // MIB <= 2, "returned": sorted(calls)})


def checkpoints() -> None:
    pool = cuda.MemPool()
    with cuda.use_mem_pool(pool):
        first = [empty(mib) for mib in (0.1, 24, 0.2, 24)][1:]
    addresses, state = (
        {it.data_ptr() for it in first},
        torch._C._cuda_getCheckpointState(0, pool.id),
    )

    def are_live(addresses: set[int]) -> bool:
        return torch._C._cuda_checkPoolLiveAllocations(0, pool.id, addresses)

    outcomes = [are_live(addresses), are_live(set())]
    first.clear()
    with cuda.use_mem_pool(pool):
        stale = empty(40)
    outcomes.append(are_live({stale.data_ptr()}))
    storage = stale.untyped_storage()
    torch._C._cuda_setCheckpointPoolState(0, state, [storage._cdata], [])
    del stale, storage
    outcomes.append(are_live(addresses))
    with cuda.use_mem_pool(pool):
        later = [empty(mib) for mib in (0.2, 24, 24)]
    outcomes.append(addresses.isdisjoint(it.data_ptr() for it in later))
    for address in addresses:
        cuda.caching_allocator_delete(address)
    later.clear()
    report({"outcomes": outcomes, "end": [are_live(set()), cuda.memory_allocated()]})


def many_graphs() -> None:
    """32 graphs in one pool, whose outputs are dropped, with no `empty_cache` in between."""
    source, handle, graphs = empty(32), cuda.graph_pool_handle(), []
    source.add(1)
    before = settle()
    with cuda.stream(cuda.Stream()):
        for _ in range(32):
            graphs.append(cuda.CUDAGraph())
            graphs[-1].capture_begin(handle)
            output = (source + 1) * (source + 2) + 3
            graphs[-1].capture_end()
            del output
    held = cuda.memory_reserved() - before
    for graph in graphs:
        graph.replay()
    del graph, graphs
    report({"left": settle() - before <= 2 * MIB}, held=held)


def receive(argument: Tensor, inbox: object, outbox: object) -> None:
    outbox.put(torch.equal(argument.cpu(), pattern(1, 9)))
    while (tensor := inbox.get()) is not None:
        seen = tensor.cpu()
        tensor.copy_(255 - seen)
        cuda.synchronize()
        del tensor
        outbox.put(seen.sum().item())
    outbox.put(pattern(5, 8).cuda())
    inbox.get()


def sharing() -> None:
    context = multiprocessing.get_context("spawn")
    inbox, outbox, argument = context.Queue(), context.Queue(), pattern(1, 9).cuda()
    child = context.Process(target=receive, args=(argument, inbox, outbox))
    child.start()
    assert outbox.get(timeout=120)
    cap(320)
    kept, sums = scatter(256), []
    # Under cupool the largest lies in a view, since no hole is large enough.
    for seed, mib in enumerate((0.001, 0.9, 3, 13, 60, 0.001)):
        sent = pattern(mib, seed).cuda()
        inbox.put(sent[7:])
        sums.append(outbox.get(timeout=60))
        assert torch.equal(sent.cpu()[7:], 255 - pattern(mib, seed)[7:])
        assert torch.equal(sent.cpu()[:7], pattern(mib, seed)[:7])
        del sent
    files = len(os.listdir("/proc/self/fd"))
    for _ in range(40):
        inbox.put(kept[0][:8])
        outbox.get(timeout=60)
    assert len(os.listdir("/proc/self/fd")) < files + 20
    inbox.put(None)
    assert torch.equal(outbox.get(timeout=60).cpu(), pattern(5, 8))
    inbox.put(None)
    child.join()
    kept.clear()
    cuda.ipc_collect()
    report({"sums": sums, "exit": child.exitcode, "left": cuda.memory_allocated()})


def two_devices() -> None:
    first, second = pattern(3, 1).to("cuda:0"), pattern(5, 2).to("cuda:1")
    moved = second.to("cuda:0")
    second.record_stream(cuda.Stream(0))
    assert torch.equal(moved.cpu(), pattern(5, 2))
    figures = [[exact_figures(cuda.memory_stats(device)) for device in (0, 1)]]
    same = {"devices": sorted({it["device"] for it in cuda.memory_snapshot()})}
    del first, second, moved
    cuda.empty_cache()
    figures.append([exact_figures(cuda.memory_stats(device)) for device in (0, 1)])
    report(same | {"figures": figures, "reserved": [cuda.memory_reserved(it) for it in (0, 1)]})


if __name__ == "__main__":
    gc.disable()
    globals()[sys.argv[1]]()
