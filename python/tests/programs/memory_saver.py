"""Pauses and resumes memory with torch_memory_saver. The argument is its hook mode.

Under `preload` it replaces the symbol `cudaMalloc`, and under `torch` it is a MemPool's allocator.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from multiprocessing import get_context
from statistics import median

import card
import torch
from reporting import digest, report
from torch_memory_saver import configure_subprocess
from torch_memory_saver import torch_memory_saver as saver

MIB = 1 << 20


def floats(mib: int) -> torch.Tensor:
    return torch.empty(mib * MIB // 4, device="cuda")


def run(mode: str) -> None:
    saver.hook_mode = mode
    torch.manual_seed(0)
    # The allocator now has free memory, which no region may use: the saver could not release it.
    floats(2048)
    with saver.region(tag="weights", enable_cpu_backup=True):
        weights = [floats(128).normal_(), floats(128).normal_(), torch.randn(1000, device="cuda")]
    bystander = floats(1).normal_()
    with saver.region(tag="kv_cache"):
        cache = [floats(128) for _ in range(4)]
    tags = ["weights", "kv_cache"]

    def forward() -> None:
        for index, layer in enumerate(cache):
            layer.copy_(weights[0] * weights[2][index]).add_(weights[1])

    forward()
    expected, expected_bystander = [layer.clone() for layer in cache], bystander.clone()
    graph = torch.cuda.CUDAGraph()
    # Only the preloaded hook can release a graph's memory, which here is one product of 128 MiB.
    if mode == "preload":
        tags.append("graph")
    with saver.cuda_graph(graph, tag="graph") if "graph" in tags else torch.cuda.graph(graph):
        forward()

    freed_mib = {}
    for tag in tags:
        calls = partial(saver.pause, tag), partial(saver.resume, tag)
        freed_mib[tag] = median(card.freed_by(*calls) for _ in range(5)) / MIB

    with card.turn():
        saver.pause()
        # Paused memory must be neither handed out nor given back.
        floats(128).zero_()
        torch.cuda.empty_cache()
        assert torch.equal(bystander, expected_bystander)
        saver.resume()
    for layer in cache:
        layer.zero_()
    graph.replay()
    assert all(map(torch.equal, cache, expected))
    report({"weights": digest(weights), "cache": digest(cache)}, freed_mib=freed_mib)


if __name__ == "__main__":
    card.show_children_the_runtime()
    with (
        configure_subprocess() if sys.argv[1] == "preload" else nullcontext(),
        ProcessPoolExecutor(1, get_context("spawn")) as process,
    ):
        process.submit(run, sys.argv[1]).result()
