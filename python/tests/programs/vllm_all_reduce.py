"""vLLM's all-reduce for tensor parallelism, between two processes that share one GPU.

At the end of its captures each rank opens the other's graph memory by legacy IPC, and from then
on the graphs' kernels read both ranks' tensors.
"""

import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from unittest.mock import patch

import torch
from reporting import digest, report
from torch import Tensor, distributed

RANKS, WIDTH = 2, 4096
# PyTorch takes the first's tensors from a large segment, and the last's from a small one.
ROWS = [512, 160, 1]


def inputs(rank: int, step: int) -> Tensor:
    """Small whole numbers, whose sums are exact."""
    generator = torch.Generator().manual_seed(RANKS * step + rank)
    return torch.randint(-8, 8, (ROWS[0], WIDTH), generator=generator).bfloat16()


def run_rank(store: str, rank: int) -> dict[str, object]:
    from vllm.distributed.device_communicators import custom_all_reduce

    distributed.init_process_group("gloo", store, rank=rank, world_size=RANKS)
    # vLLM would ask whether GPU 0 can reach GPU 1.
    with patch.object(custom_all_reduce, "_can_p2p", return_value=True):
        reducer = custom_all_reduce.CustomAllreduce(distributed.group.WORLD, 0)
    assert not reducer.disabled

    source = inputs(rank, 0).cuda()
    pool, graphs = torch.cuda.graph_pool_handle(), []
    with reducer.capture():
        for rows in ROWS:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=pool):
                hidden = reducer.custom_all_reduce(source[:rows] * 2)
                graphs.append((graph, reducer.custom_all_reduce(hidden + rank)))

    sums = []
    for step in range(3):
        source.copy_(inputs(rank, step))
        total = sum(inputs(each, step) for each in range(RANKS))
        assert torch.equal(reducer.custom_all_reduce(source).cpu(), total)
        for graph, output in graphs:
            graph.replay()
            sums.append(output.cpu())
            assert torch.equal(sums[-1], total[: len(output)] * 2 * RANKS + sum(range(RANKS)))

    # Neither rank may free memory that the other still reads.
    distributed.barrier()
    reducer.close()
    distributed.destroy_process_group()
    return {"backend": torch.cuda.get_allocator_backend(), "sums": digest(sums)}


if __name__ == "__main__":
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(RANKS, get_context("spawn")) as processes,
    ):
        ranks = list(processes.map(partial(run_rank, f"file://{folder}/store"), range(RANKS)))
    report({"sums": [rank["sums"] for rank in ranks]}, ranks=[rank["backend"] for rank in ranks])
