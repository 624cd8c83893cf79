"""What the programs share: a repeatable start, figures to compare, and the last line."""

import gc
import hashlib
import json
from collections.abc import Iterable

import torch


def start(deterministic_algorithms: bool = True) -> None:
    # Otherwise a peak would depend on when the collector happens to run.
    gc.disable()
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(deterministic_algorithms)
    torch.utils.deterministic.fill_uninitialized_memory = False


def digest(tensors: Iterable[torch.Tensor]) -> str:
    state = hashlib.sha256()
    for tensor in tensors:
        tensor = tensor.detach().cpu()
        assert tensor.isfinite().all()
        state.update(tensor.flatten().view(torch.uint8).numpy().tobytes())
    return state.hexdigest()


def settle() -> int:
    """Completes every pending free, and returns the bytes that stay reserved."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def reset_peak() -> None:
    settle()
    torch.cuda.reset_peak_memory_stats()


def requested(less: int = 0) -> dict[str, int]:
    settle()
    stats = torch.cuda.memory_stats()
    return {name: stats[f"requested_bytes.all.{name}"] - less for name in ("current", "peak")}


def report(same: dict[str, object], **others: object) -> None:
    """`same` holds all that must not depend on the allocator."""
    print(json.dumps({"backend": torch.cuda.get_allocator_backend(), "same": same, **others}))
