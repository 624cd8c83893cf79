"""Times the sending of tensors to another process, under cupool and under PyTorch's allocators.

A transfer is the sender's pickling, and the receiver's unpickling and dropping of the tensors.
Prints the rows of docs/python.md: the medians, in ms, of first transfers and of later ones.
"""

import os
import pickle
import statistics
import subprocess
import sys
import time
from multiprocessing.reduction import ForkingPickler

MIB = 1 << 20
# A layer's norms, attention and feed-forward weights, in bytes.
LAYER = [4096, 4096, 256, 256, 8 * MIB, 2 * MIB, 2 * MIB, 8 * MIB, 24 * MIB, 24 * MIB, 24 * MIB]
LOADS = {
    "1,000 tensors of 4 KiB": [4096] * 1000,
    "A model's 396 weights, 3.2 GiB": LAYER * 36,
    "300 tensors of 8 MiB": [8 * MIB] * 300,
    "One tensor of 256 MiB": [256 * MIB],
    "One tensor of 8 GiB": [8192 * MIB],
}
CUPOOL, DEFAULT = {"CUPOOL_TORCH": "1"}, {"CUPOOL_TORCH": "0"}
EXPANDABLE = DEFAULT | {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
# The variables of the sender and of the receiver.
PAIRS = {
    "cupool": (CUPOOL, CUPOOL),
    "cupool to default": (CUPOOL, DEFAULT),
    "Default": (DEFAULT, DEFAULT),
    "Expandable": (EXPANDABLE, EXPANDABLE),
}


def start(role: str, variables: dict[str, str], *arguments: str) -> subprocess.Popen[bytes]:
    command, pipe = [sys.executable, __file__, role, *arguments], subprocess.PIPE
    return subprocess.Popen(command, env=os.environ | variables, stdin=pipe, stdout=pipe)


def ask(process: subprocess.Popen[bytes], request: object) -> float:
    pickle.dump(request, process.stdin)
    process.stdin.flush()
    return pickle.load(process.stdout)


def answer(function: object) -> None:
    """Replies to each request with what `function` makes of it, until the input ends."""
    while sys.stdin.buffer.peek():
        pickle.dump(function(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.buffer.flush()


def receive() -> None:
    import torch

    def open_and_drop(data: bytes) -> float:
        begun = time.perf_counter()
        pickle.loads(data)
        return time.perf_counter() - begun

    torch.zeros(1, device="cuda")
    answer(open_and_drop)


def send(pair: str) -> None:
    import torch
    import torch.multiprocessing

    def transfer(tensors: list[torch.Tensor]) -> float:
        begun = time.perf_counter()
        data = bytes(ForkingPickler.dumps(tensors))
        return 1e3 * (time.perf_counter() - begun + ask(receiver, data))

    def transfer_new(sizes: list[int]) -> list[float]:
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
        tensors = [torch.zeros(size, dtype=torch.uint8, device="cuda") for size in sizes]
        torch.cuda.synchronize()
        return [transfer(tensors) for _ in range(3)]

    def measure(sizes: list[int]) -> str:
        rounds = [transfer_new(sizes) for _ in range(5)]
        first, later = [it[0] for it in rounds], [ms for it in rounds for ms in it[1:]]
        return f"{statistics.median(first):.1f}, {statistics.median(later):.1f}"

    with start("receive", PAIRS[pair][1]) as receiver:
        answer(measure)


def main() -> None:
    senders = [start("send", variables, pair) for pair, (variables, _) in PAIRS.items()]
    # This waits until every process has started, and makes its first use of sharing.
    for sender in senders:
        ask(sender, [512])
    print("| Load | " + " | ".join(PAIRS) + " |")
    for name, sizes in LOADS.items():
        print(f"| {name} | " + " | ".join(str(ask(it, sizes)) for it in senders) + " |", flush=True)
    for sender in senders:
        sender.communicate()


if __name__ == "__main__":
    {"send": send, "receive": receive, "": main}["".join(sys.argv[1:2])](*sys.argv[2:])
