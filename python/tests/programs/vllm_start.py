"""The memory calls and captures with which vLLM starts, around a toy model."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import torch
from reporting import digest, report, requested, settle, start
from torch import Tensor, accelerator
from torch.nn.functional import rms_norm, silu

MIB = 1 << 20
BUDGET_BYTES = 1024 * MIB
WIDTH, LAYERS, BLOCK_TOKENS = 2048, 3, 16
SIZES = [2048, 1536, 1024, 768, *range(512, 31, -32), 16, 8, 4, 2, 1]
WHOLE_SIZES = [64, 32, 16, 8, 4, 2, 1]
KIND = {"dtype": torch.bfloat16, "device": "cuda"}

Tensors = tuple[Tensor, ...]


def unowned(tensor: Tensor) -> Tensor:
    """The same memory, in a tensor that does not keep it allocated."""
    storage = torch._C._construct_storage_from_data_pointer(
        tensor.data_ptr(), tensor.device, tensor.nbytes
    )
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


def piece(index: int, hidden: Tensor, attended: Tensor | None = None) -> Tensors:
    """All that lies between two attentions."""
    if index > 0:
        _, up, down = weights[index - 1]
        hidden = hidden + attended
        gate, value = (rms_norm(hidden, [WIDTH]) @ up).chunk(2, dim=1)
        hidden = hidden + (silu(gate) * value) @ down
    if index == LAYERS:
        return (hidden,)
    return hidden, rms_norm(hidden, [WIDTH]) @ weights[index][0], torch.empty_like(hidden)


def forward(size: int, run: Callable[..., Tensors] = piece) -> Tensors:
    arguments = (inputs[:size],)
    for layer in range(LAYERS):
        hidden, projected, attended = run(layer, *arguments)
        query, key, value = projected.chunk(3, dim=1)
        if cache is not None:
            key = cache[layer, 0, :size].copy_(key)
            value = cache[layer, 1, :size].copy_(value)
        torch.mul((query * key).sigmoid(), value, out=attended)
        arguments = hidden, attended
    return run(LAYERS, *arguments)


class Graphs:
    """Graphs that share one pool and own none of their outputs."""

    def __init__(self) -> None:
        self.pool, self.entries = torch.cuda.graph_pool_handle(), {}

    def run(self, key: object, work: Callable[[], Tensors], tidy: bool = True) -> Tensors:
        if key in self.entries:
            graph, outputs = self.entries[key]
            graph.replay()
            return outputs
        graph = torch.cuda.CUDAGraph()
        with ExitStack() as stack:
            if not tidy:
                for name in ("gc.collect", "torch.cuda.empty_cache"):
                    stack.enter_context(patch(name, lambda: None))
            with torch.cuda.graph(graph, pool=self.pool, stream=stream):
                outputs = work()
        self.entries[key] = graph, tuple(map(unowned, outputs))
        return outputs

    def piece(self, index: int, *arguments: Tensor) -> Tensors:
        key = len(arguments[0]), index
        return self.run(key, partial(piece, index, *arguments), tidy=index == 0)

    def piecewise(self, size: int) -> Tensors:
        return forward(size, self.piece)

    def whole(self, size: int) -> Tensors:
        return self.run(size, partial(forward, size))

    def capture(self, sizes: list[int], whole_sizes: list[int]) -> None:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for size in sizes:
                forward(size)
                self.piecewise(size)
            for size in whole_sizes:
                forward(size)
                self.whole(size)
        torch.cuda.current_stream().wait_stream(stream)


def measure() -> dict[str, int]:
    accelerator.synchronize()
    gc.collect()
    accelerator.empty_cache()
    stats = accelerator.memory_stats(0)
    return {
        "current": stats.get("allocated_bytes.all.current", 0),
        "peak": stats.get("allocated_bytes.all.peak", 0),
        "reserved": accelerator.memory_reserved(0),
        "total": accelerator.get_memory_info(0)[1],
    }


def fits(mib: int) -> bool:
    try:
        torch.zeros(mib * MIB, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        return False
    return True


start()
accelerator.set_device_index(0)
initial = measure()

shapes = [(WIDTH, 3 * WIDTH), (WIDTH, 8 * WIDTH), (4 * WIDTH, WIDTH)]
weights = [
    [torch.randn(shape, **KIND).mul_(shape[0] ** -0.5) for shape in shapes] for _ in range(LAYERS)
]
inputs, cache = torch.randn(SIZES[0], WIDTH, **KIND), None
loaded = measure()
same = {"total": initial["total"], "requested_by_weights": requested()}

accelerator.reset_peak_memory_stats(0)
forward(SIZES[0])
profiled = measure()
same["requested_by_profile"] = requested()

# A first round of captures, in a pool that is thrown away, estimates what the graphs will take.
stream = torch.cuda.Stream()
with torch.cuda.stream(stream):
    forward(SIZES[0])
before = settle()
graphs = Graphs()
graphs.capture(SIZES[:2], WHOLE_SIZES[:2])
trial_bytes = settle() - before
del graphs
left_by_trial = settle() - before

block_bytes = LAYERS * 2 * BLOCK_TOKENS * WIDTH * inputs.element_size()
blocks = (BUDGET_BYTES - profiled["peak"]) // block_bytes
cache = torch.zeros(LAYERS, 2, blocks * BLOCK_TOKENS, WIDTH, **KIND)

# The second request fits under the cap only in place of the first one's cached memory.
torch.cuda.set_per_process_memory_fraction((settle() + 384 * MIB) / initial["total"], 0)
same["fits_capped"] = [fits(256), fits(320), fits(768)]
torch.cuda.set_per_process_memory_fraction(1.0, 0)
same["fits_lifted"] = fits(768)

before = settle()
accelerator.reset_peak_memory_stats(0)
graphs = Graphs()
graphs.capture(SIZES, WHOLE_SIZES)
capture_bytes = settle() - before

replays = [(graphs.piecewise, size) for size in SIZES]
replays += [(graphs.whole, size) for size in WHOLE_SIZES]
outputs = []
for index in torch.randperm(len(replays)).tolist():
    replay, size = replays[index]
    inputs.normal_()
    output = replay(size)[0].clone()
    torch.testing.assert_close(output, forward(size)[0], rtol=0.05, atol=0.1)
    outputs.append(output.cpu())

# The cache's size follows from allocated bytes, which may differ between allocators.
same |= {"outputs": digest(outputs), **requested(less=cache.nbytes)}
report(
    same,
    initial=initial,
    loaded=loaded,
    profiled=profiled,
    cache_bytes=cache.nbytes,
    trial_bytes=trial_bytes,
    left_by_trial=left_by_trial,
    capture_bytes=capture_bytes,
)
