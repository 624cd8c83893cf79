"""Compares cupool with PyTorch's default and expandable allocators on real models.

Needs an idle 80 GB GPU, and cupool, torch, torchvision, transformers, peft and CuPy. Prints the
rows of docs/python.md as they come, and exits with 1 if results differ or a measurement fails.
"""

import argparse
import importlib
import math
import multiprocessing
import os
import statistics
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

GIB = 1 << 30
MIB = 1 << 20
ALLOCATORS = ("cupool", "default", "expandable")
# The steps that are timed, and a budget in GiB that is ample for any allocator.
WORKLOADS = {
    "resnet-serve": (8, 6),
    "lora-train": (6, 15),
    "gpt2-train": (10, 17),
    "llm-continuous": (60, 12),
    "llm-generate": (40, 7),
    "moe-generate": (30, 8),
    "four-streams": (60, 7),
    "bert-serve": (60, 4),
    "bert-graphs": (80, 4),
}
# The budgets tried, over peak live bytes.
LADDER = (1.01, 1.02, 1.03, 1.04, 1.05, 1.07, 1.1, 1.15, 1.2, 1.25, 1.3, 1.35, 1.4, 1.5, 1.75, 2.0)
# cupool's budget when results are compared. The scratch memory of graphs is held but not live.
IDENTITY_BUDGETS = dict.fromkeys(WORKLOADS, 1.07) | {"bert-graphs": 1.5}
# What a process takes outside its allocator.
CONTEXT_BYTES = GIB


def call(function: str, *arguments: object) -> Any:
    return getattr(importlib.import_module("workloads"), function)(*arguments)


def start(allocator: str, budget_bytes: int | None = None) -> ProcessPoolExecutor:
    """A new process on one allocator."""
    context = multiprocessing.get_context("forkserver")
    return ProcessPoolExecutor(1, context, call, ("use_allocator", allocator, budget_bytes))


def in_parallel(function: Callable[[Any], Any], items: Any) -> list[Any]:
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def spread(figures: list[float]) -> str:
    return f"{statistics.median(figures):.2f} ({min(figures):.2f}-{max(figures):.2f})"


class Card:
    """Runs untimed processes side by side, never so many that the card itself runs out."""

    def __init__(self, free_bytes: int) -> None:
        self.free_bytes, self.changed = free_bytes, threading.Condition()

    @contextmanager
    def room(self, needed_bytes: int) -> Iterator[None]:
        with self.changed:
            self.changed.wait_for(lambda: self.free_bytes >= needed_bytes)
            self.free_bytes -= needed_bytes
        try:
            yield
        finally:
            with self.changed:
                self.free_bytes += needed_bytes
                self.changed.notify_all()

    def measure(self, function: str, name: str, budget_bytes: int, allocator: str) -> Any:
        with self.room(budget_bytes + CONTEXT_BYTES), start(allocator, budget_bytes) as process:
            return process.submit(call, function, name).result()


def identity(card: Card, name: str) -> bool:
    """cupool gets a tight budget, so that it has to move pages and take from other streams."""
    theirs, live_bytes = card.measure("digest", name, WORKLOADS[name][1] * GIB, "default")
    ours, _ = card.measure("digest", name, int(live_bytes * IDENTITY_BUDGETS[name]), "cupool")
    row(name, ours, theirs, "identical" if ours == theirs else "DIFFERENT")
    return ours == theirs


def budget(card: Card, name: str) -> bool:
    """Climbs the ladder with cupool, then tries PyTorch's modes on that rung and bisects."""
    live_bytes = card.measure("complete", name, WORKLOADS[name][1] * GIB, "default")

    def rung_bytes(rung: int) -> int:
        return math.ceil(live_bytes * LADDER[rung] / MIB) * MIB

    def completes(allocator: str, rung: int) -> bool:
        return card.measure("complete", name, rung_bytes(rung), allocator) is not None

    def bisect(allocator: str) -> int:
        failed, passed, rung = -1, len(LADDER), ours
        while passed - failed > 1:
            failed, passed = (failed, rung) if completes(allocator, rung) else (rung, passed)
            rung = (failed + passed) // 2
        return passed

    ours = next(rung for rung in range(len(LADDER)) if completes("cupool", rung))
    rungs = [ours, *in_parallel(bisect, ALLOCATORS[1:])]
    cells = [f"{LADDER[rung]:.2f}" if rung < len(LADDER) else "over 2" for rung in rungs]
    only_ours = f"{rung_bytes(ours) // MIB} MiB" if ours < min(rungs[1:]) else ""
    row(name, live_bytes // MIB, *cells, only_ours)
    return True


def timing(processes: dict[str, ProcessPoolExecutor], rounds: int, name: str) -> bool:
    """One process runs at a time, in an order that turns each round."""
    job = (call, "step_ms", name, WORKLOADS[name][0])
    in_parallel(lambda process: process.submit(call, "empty_cache").result(), processes.values())
    in_parallel(lambda process: process.submit(*job).result(), processes.values())
    times: dict[str, list[float]] = {allocator: [] for allocator in ALLOCATORS}
    for turn in range(rounds):
        for place in range(len(ALLOCATORS)):
            allocator = ALLOCATORS[(turn + place) % len(ALLOCATORS)]
            times[allocator].append(processes[allocator].submit(*job).result())
    row(name, *map(spread, times.values()))
    return True


def tail() -> bool:
    """BERT's latency with no budget, and then with 1.02 times the peak of live bytes."""
    row("allocator", "budget", "failed", "median, ms", "99th percentile", "worst", "pages mapped")
    budget_bytes = None
    for is_capped in (False, True):
        for allocator in ("cupool", "expandable"):
            with start(allocator, budget_bytes) as process:
                times, failures, moves, live_bytes = process.submit(
                    call, "serve_bert", 200, 1000
                ).result()
            percentiles = statistics.quantiles(times, n=100)
            figures = (f"{ms:.2f}" for ms in (percentiles[49], percentiles[98], max(times)))
            row(
                allocator,
                f"{budget_bytes // MIB} MiB" if is_capped else "none",
                failures,
                *figures,
                moves,
            )
        budget_bytes = int(1.02 * live_bytes)
    return True


def cupy(rounds: int) -> bool:
    row("cupool, µs", "CuPy's pool")
    with start("default") as process:
        row(*map(spread, process.submit(call, "cupy_us", rounds).result()))
    return True


def reporting(measure: Callable[[str], bool], name: str) -> bool:
    """One workload's failure does not cost the others' figures."""
    try:
        return measure(name)
    except Exception:
        print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
        return False


def prepare_forks() -> None:
    """Has one server import PyTorch and the models, and fork every process."""
    here = Path(__file__).resolve().parent
    paths = [here, here.parents[1] / "benches" / "traces", *filter(None, sys.path)]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    os.environ.pop("CUPOOL_TORCH", None)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    multiprocessing.set_forkserver_preload(["workloads"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=("identity", "time", "budget", "tail", "cupy"))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5, help="timed passes of each allocator")
    arguments = parser.parse_args()
    names, passed = arguments.workloads, []
    prepare_forks()
    with start("default") as process:
        print(process.submit(call, "describe").result(), flush=True)
        card = Card(process.submit(call, "free_bytes").result() - 2 * GIB)
    for part in arguments.parts:
        if part == "identity":
            row("workload", *ALLOCATORS[:2], "results")
            passed += in_parallel(partial(reporting, partial(identity, card)), names)
        elif part == "budget":
            row("workload", "peak live, MiB", *ALLOCATORS, "cap that only cupool completes in")
            passed += in_parallel(partial(reporting, partial(budget, card)), names)
        elif part == "tail":
            passed.append(reporting(lambda _: tail(), part))
        elif part == "cupy":
            passed.append(reporting(lambda _: cupy(arguments.rounds), part))
        else:
            row("workload, ms a step", *ALLOCATORS)
            processes = {allocator: start(allocator) for allocator in ALLOCATORS}
            passed += [reporting(partial(timing, processes, arguments.rounds), n) for n in names]
            in_parallel(ProcessPoolExecutor.shutdown, processes.values())
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
