"""The workloads of benches/traces/record.py and a captured graph, and what is measured on them.

Importing this leaves CUDA alone, so that each measurement can fork a process that picks its own
allocator.
"""

import gc
import hashlib
import os
import random
import time
from collections.abc import Callable

import cupool.torch
import peft  # noqa: F401 - Imported once here, and not in every fork.
import record
import torch
import torchvision  # noqa: F401
import transformers

Watch = Callable[[torch.nn.Module], None]

for architecture in ("LlamaForCausalLM", "MixtralForCausalLM", "BertModel", "GPT2LMHeadModel"):
    getattr(transformers, architecture)
transformers.logging.set_verbosity_error()
gc.freeze()


class GraphedBert(torch.nn.Module):
    """One graph for each shape of input, all in one graph pool."""

    SHAPES = ((32, 256), (8, 512), (16, 64), (1, 128))

    def __init__(self) -> None:
        super().__init__()
        self.model, self.graphs = record.bert(), {}
        handle = torch.cuda.graph_pool_handle()
        for shape in self.SHAPES:
            tokens, graph = record.ids(*shape), torch.cuda.CUDAGraph()
            self.encode(tokens)
            with torch.cuda.graph(graph, pool=handle):
                self.graphs[shape] = (graph, tokens, self.encode(tokens))

    def encode(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model.encoder(self.model.embeddings(tokens))[0]

    def forward(self, tokens: torch.Tensor) -> tuple[torch.Tensor]:
        if tuple(tokens.shape) not in self.graphs:
            return (self.encode(tokens),)
        graph, static_tokens, output = self.graphs[tuple(tokens.shape)]
        static_tokens.copy_(tokens)
        graph.replay()
        return (output.clone(),)


@torch.inference_mode()
def bert_graphs(watch: Watch) -> None:
    """Replays, with an eager request of another shape after every third."""
    model = GraphedBert()
    watch(model)
    for step in range(120):
        eager = (random.randint(1, 32), record.length(128, 512))
        model(record.ids(*(eager if step % 4 == 3 else random.choice(model.SHAPES))))


def run(name: str, watch: Watch) -> None:
    """Runs a workload from a fixed seed. `watch` gets its model, before the first call returns."""
    random.seed(1)
    torch.manual_seed(1)
    torch.backends.cuda.enable_cudnn_sdp(False)

    def find_model(module: torch.nn.Module, _inputs: object) -> None:
        finder.remove()
        watch(module)

    if name == "bert-graphs":
        bert_graphs(watch)
    else:
        finder = torch.nn.modules.module.register_module_forward_pre_hook(find_model)
        getattr(record, name.replace("-", "_"))()
    torch.cuda.synchronize()


def use_allocator(allocator: str, budget_bytes: int | None) -> None:
    """Sets up a new process."""
    torch.set_num_threads(1)
    if allocator == "cupool":
        cupool.torch.install(**({"budget_bytes": budget_bytes} if budget_bytes else {}))
        return
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{allocator == 'expandable'}")
    if budget_bytes:
        torch.cuda.set_per_process_memory_fraction(budget_bytes / torch.cuda.mem_get_info()[1])


def describe() -> str:
    return (
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, "
        f"transformers {transformers.__version__}"
    )


def free_bytes() -> int:
    return torch.cuda.mem_get_info()[0]


def checksums(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Row and column sums of the bits. They stay on the GPU, so that no stream is made to wait."""
    bits = torch.atleast_2d(tensor.detach()).flatten(0, -2).contiguous().view(torch.int16)
    blocks = bits.split(max(1, (1 << 25) // bits.shape[1]))
    return [block.sum(axis, dtype=torch.int64) for block in blocks for axis in (0, 1)]


def digest(name: str) -> tuple[str, int]:
    """A hash of every step's output and the final weights, and the peak of live bytes."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    # Inference needs no refusal of operations such as histc, which only count.
    torch.use_deterministic_algorithms(True, warn_only=not name.endswith("train"))
    sums, finite, models = [], [], []

    def keep(_module: object, _inputs: object, output: object) -> None:
        tensor = output if torch.is_tensor(output) else output[0]
        sums.extend(checksums(tensor))
        finite.append(tensor.isfinite().all())

    def watch(model: torch.nn.Module) -> None:
        models.append(model)
        model.register_forward_hook(keep)

    run(name, watch)
    assert torch.stack(finite).all(), "outputs that overflowed would agree whatever happened"
    for weights in models[0].parameters():
        sums.extend(checksums(weights))
    return hashlib.sha256(torch.cat(sums).cpu().numpy()).hexdigest()[:16], peak_live_bytes()


class EnoughStepsError(Exception):
    """Leaves a workload early."""


def step_ms(name: str, steps: int) -> float:
    """The mean time of the steps that follow the first. A step is one call of the model."""
    calls, marks = [], []

    def tick(*_: object) -> None:
        calls.append(None)
        if len(calls) in (1, steps + 1):
            torch.cuda.synchronize()
            marks.append(time.perf_counter())
        if len(marks) == 2:
            raise EnoughStepsError

    try:
        run(name, lambda model: model.register_forward_hook(tick))
    except EnoughStepsError:
        pass
    else:
        raise ValueError(f"{name} has fewer than {steps + 1} steps")
    gc.collect()
    return (marks[1] - marks[0]) * 1000 / steps


def empty_cache() -> None:
    torch.cuda.empty_cache()


def complete(name: str) -> int | None:
    """The peak of live bytes in a whole run, or None if it runs out of memory."""
    try:
        run(name, lambda _: None)
    except torch.OutOfMemoryError:
        return None
    return peak_live_bytes()


def peak_live_bytes() -> int:
    return torch.cuda.memory_stats()["requested_bytes.all.peak"]


@torch.inference_mode()
def serve_bert(warm_up: int, requests: int) -> tuple[list[float], int, int, int]:
    """Serves requests of ever new batch and length, one at a time. For those after the warm-up it
    returns each one's milliseconds, how many failed and cupool's page moves, and then the peak.
    """
    random.seed(2)
    torch.backends.cuda.enable_cudnn_sdp(False)
    model, times, failures, moves = record.bert(), [], 0, 0
    is_pooled = torch.cuda.get_allocator_backend() == "cupool"
    for request in range(warm_up + requests):
        if request == warm_up:
            times, failures = [], 0
            moves = -cupool.torch.pool().stats().page_moves if is_pooled else 0
        shape, start = (random.randint(1, 128), record.length(128, 512)), time.perf_counter()
        try:
            model(record.ids(*shape))
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1000)
        except torch.OutOfMemoryError:
            failures += 1
    moves += cupool.torch.pool().stats().page_moves if is_pooled else 0
    return times, failures, moves, peak_live_bytes()


def cupy_us(rounds: int) -> list[list[float]]:
    """Microseconds for an allocation and its free, in cupool and in CuPy's own pool, in turns."""
    import cupool.cupy
    import cupy

    allocators = (cupool.cupy.Allocator(cupool.Pool()), cupy.get_default_memory_pool().malloc)
    alloc, sizes = cupy.cuda.alloc, [1000, 1 << 16, 1 << 20, 1 << 24] * 25_000
    times: list[list[float]] = [[], []]
    for _ in range(rounds + 1):
        for allocator, own_times in zip(allocators, times, strict=True):
            cupy.cuda.set_allocator(allocator)
            start = time.perf_counter()
            for size in sizes:
                alloc(size)
            own_times.append((time.perf_counter() - start) * 1e6 / len(sizes))
    return [own_times[1:] for own_times in times]
