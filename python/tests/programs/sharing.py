"""Sends tensors to a process of its own, which has cupool or not as the second argument says."""

import gc
import os
import pickle
import resource
import subprocess
import sys

import torch
from reporting import report, settle
from torch import Tensor, cuda
from torch.multiprocessing.reductions import reduce_tensor

from driver import MIB, blocked, empty


def pattern(mib: float, seed: int) -> Tensor:
    """No page of it is like another, and making it is quick."""
    words = torch.arange(int(mib * MIB) // 4, dtype=torch.int32)
    return words * 7 + seed


def rebuild(reduced: tuple) -> Tensor:
    return reduced[0](*reduced[1])


class Receiver:
    """What the other process does on request."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []

    def backend(self) -> str:
        return cuda.get_allocator_backend()

    def take(self, reduced: list[tuple]) -> None:
        self.tensors += map(rebuild, reduced)

    def negate(self, mib: float, seed: int) -> bool:
        """Checks the newest tensor, writes to it, and drops it."""
        tensor, expected = self.tensors.pop(), pattern(mib, seed)
        is_right = torch.equal(tensor.cpu(), expected)
        tensor.copy_(-expected)
        cuda.synchronize()
        return is_right

    def drop_one_beside_a_busy_stream(self) -> bool:
        with blocked(cuda.Stream()) as gave_up:
            self.tensors.pop()
        return gave_up.is_set()

    def last_words(self) -> list[int]:
        words = [it[-1:].cpu().item() for it in self.tensors]
        self.tensors.clear()
        return words

    def make(self, mib: float, seed: int) -> tuple:
        self.tensors.append(pattern(mib, seed).cuda())
        return reduce_tensor(self.tensors[-1])


def serve() -> None:
    receiver = Receiver()
    while request := pickle.load(sys.stdin.buffer):
        pickle.dump(getattr(receiver, request[0])(*request[1:]), sys.stdout.buffer)
        sys.stdout.buffer.flush()


class Other:
    """The other process. Under the control it has PyTorch's allocator in any case."""

    def __init__(self, kind: str) -> None:
        variables = {} if kind == "cupool" else {"CUPOOL_TORCH": "0"}
        if kind == "expandable":
            variables["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [sys.executable, __file__, "serve"]
        self.process = subprocess.Popen(command, env=os.environ | variables, **pipes)
        ours = cuda.get_allocator_backend()
        assert self.ask("backend") == (ours if kind == "cupool" else "native")

    def ask(self, *request: object) -> object:
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout) if request else self.process.wait()


def descriptors() -> list[int]:
    return [int(name) for name in os.listdir("/proc/self/fd")]


def both_ways(kind: str) -> None:
    other, outcomes = Other(kind), []

    def send(mib: float, seed: int) -> None:
        tensor = pattern(mib, seed).cuda()
        other.ask("take", [reduce_tensor(tensor)])
        outcomes.append(other.ask("negate", mib, seed))
        outcomes.append(torch.equal(tensor.cpu(), -pattern(mib, seed)))

    # The receiver keeps this one, and with it whatever it has mapped or cached.
    kept = pattern(0.001, 1).cuda()
    other.ask("take", [reduce_tensor(kept)])
    for seed, mib in enumerate((0.001, 0.9, 3, 50, 33, 50)):
        send(mib, seed)
        # The next tensor gets new pages, with the addresses and descriptors of these.
        settle()
    # Under cupool the first lies in a hole, and the second in a view.
    held = [empty(16) for _ in range(16)][::2]
    cuda.set_per_process_memory_fraction(330 * MIB / cuda.mem_get_info()[1])
    send(13, 7)
    send(60, 8)
    cuda.set_per_process_memory_fraction(1.0)
    for seed, mib in enumerate((0.5, 45)):
        outcomes.append(
            torch.equal(rebuild(other.ask("make", mib, seed)).cpu(), pattern(mib, seed))
        )
    other.ask("last_words")
    del kept, held
    cuda.ipc_collect()
    report({"outcomes": outcomes, "left": settle(), "exit": other.ask()})


def many(kind: str) -> None:
    """A state dict goes twice, under the usual limit on open files."""
    other = Other(kind)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    tensors = [pattern(mib, seed).cuda() for seed, mib in enumerate([0.004, 0.004, 3] * 100)]
    expected = [it[-1:].cpu().item() for it in tensors]
    before, counts, same = len(descriptors()), [], {}
    for _ in range(2):
        other.ask("take", [reduce_tensor(it) for it in (*tensors, pattern(0.004, 0).cuda())])
        counts.append(len(descriptors()) - before)
        same["waited"] = other.ask("drop_one_beside_a_busy_stream")
        assert other.ask("last_words") == expected
    tensors.clear()
    cuda.ipc_collect()
    same |= {"left": settle(), "exit": other.ask()}
    report(same, counts=counts, kept=sum(it >= 1024 for it in descriptors()))


if __name__ == "__main__":
    gc.disable()
    globals()[sys.argv[1]](*sys.argv[2:])
