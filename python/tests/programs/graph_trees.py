"""Compiles a model that branches on its data. The argument is `inference` or `training`."""

import copy
import sys

import torch
from reporting import digest, report, requested, reset_peak, start
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config, cudagraph_trees

TRAINING = sys.argv[1] == "training"


class Branching(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Linear(256, 1024, bias=False)
        self.narrow = nn.Linear(1024, 128, bias=False)
        self.wide = nn.Linear(1024, 2048, bias=False)

    def forward(self, batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = self.stem(batch).tanh()
        # The graph breaks here, and `hidden` must outlive whichever graph comes next.
        if batch[0, 0] > 0:
            return hidden, self.narrow(hidden)
        return hidden, self.wide(hidden)


def step(model: nn.Module, batch: torch.Tensor) -> list[torch.Tensor]:
    torch.compiler.cudagraph_mark_step_begin()
    with torch.set_grad_enabled(TRAINING):
        hidden, output = model(batch)
    results = [hidden.detach().cpu(), output.detach().cpu()]
    if TRAINING:
        (output.square().mean() + hidden.square().mean()).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.grad is not None:
                    results.append(parameter.grad.cpu())
                    parameter.sub_(parameter.grad)
        model.zero_grad()
    return results


def run(signs: str) -> str:
    results = []
    for sign in signs:
        batch = torch.randn(512, 256)
        batch[0, 0] = 1 if sign == "+" else -1
        batch = batch.to("cuda")
        actual = step(compiled, batch)
        torch.testing.assert_close(actual, step(eager, batch), rtol=1e-3, atol=1e-4)
        results += actual
    return digest(results)


start()
config.shape_padding = False
config.triton.autotune_pointwise = False
config.triton.slow_path_cudagraph_asserts = True
eager = Branching().to("cuda")
compiled = torch.compile(copy.deepcopy(eager), mode="reduce-overhead")

# The second branch is first taken after a replay of the stem, so a checkpoint is restored.
same = {"recorded": run("+++---+-")}
reset_peak()
same |= {"replayed": run("-++-"), **requested()}
manager = cudagraph_trees.get_manager(0)
same |= {
    "checkpoints": manager.debug_checkpointing_counter,
    "branches": [sum(map(len, root.children.values())) for root in manager.get_roots()],
    "skips": counters["inductor"]["cudagraph_skips"],
}
report(same)
