"""What SGLang's start adds to vLLM's: pools of its own, also within a capture, and snapshots."""

import torch
from reporting import digest, report, requested, settle, start

WIDTH = 2048


def blocks(pool_id: tuple[int, int], state: str) -> list[dict]:
    segments = torch.cuda.memory_snapshot(pool_id, include_traces=False)
    return [block for each in segments for block in each["blocks"] if block["state"] == state]


def overlaps(pool_id: tuple[int, int], state: str, tensor: torch.Tensor) -> bool:
    return any(
        -tensor.nbytes < tensor.data_ptr() - block["address"] < block["size"]
        for block in blocks(pool_id, state)
    )


start()

# Whole tensors pass through a pool of their own, so that the shards kept pin none of its memory.
staging, weights = torch.cuda.MemPool(), []
for _ in range(2):
    with torch.cuda.use_mem_pool(staging):
        whole = torch.randn(16 * WIDTH, WIDTH, device="cuda")
    weights.append(whole[:WIDTH] * WIDTH**-0.5)
    staged_bytes = whole.nbytes
    del whole
before = settle()
del staging
released_bytes = before - settle()

inputs = torch.randn(1024, WIDTH, device="cuda")
graph, graph_pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
buffers, stream = torch.cuda.MemPool(), torch.cuda.Stream()
stream.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(stream):
    torch.mm(inputs, weights[0])

with torch.cuda.graph(graph, pool=graph_pool, stream=stream):
    hidden = (inputs @ weights[0]).tanh()
    # The graph's pool is set aside while a buffer for communication comes from another.
    torch._C._cuda_endAllocateToPool(0, graph_pool)
    with torch.cuda.use_mem_pool(buffers):
        buffer = torch.empty_like(hidden)
    torch._C._cuda_beginAllocateCurrentThreadToPool(0, graph_pool)
    output = (buffer.copy_(hidden) @ weights[1]).tanh()
    del hidden

outputs = []
for _ in range(3):
    inputs.normal_()
    graph.replay()
    expected = ((inputs @ weights[0]).tanh() @ weights[1]).tanh()
    torch.testing.assert_close(output, expected, rtol=1e-3, atol=1e-4)
    outputs.append(output.cpu())

pools = {"graph": graph_pool, "buffers": buffers.id}
places = {
    name: [
        f"{pool}: {state}"
        for pool, pool_id in pools.items()
        for state in ("active_allocated", "inactive")
        if overlaps(pool_id, state, tensor)
    ]
    for name, tensor in {"inputs": inputs, "buffer": buffer, "output": output}.items()
}
report(
    {"outputs": digest(outputs), "places": places, **requested()},
    staged_bytes=staged_bytes,
    released_bytes=released_bytes,
    free_in_graph_pool=sum(block["size"] for block in blocks(graph_pool, "inactive")),
)
