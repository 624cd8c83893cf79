"""Trains on one rank with NCCL. The argument is `ddp` or `fsdp`."""

import sys
import tempfile

import torch
from reporting import digest, report, requested, reset_peak, start
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


def wrap(model: nn.Sequential) -> nn.Module:
    if sys.argv[1] == "ddp":
        return nn.parallel.DistributedDataParallel(model, device_ids=[0], bucket_cap_mb=4)
    mesh = init_device_mesh("cuda", (1,))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*model, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def train() -> dict[str, object]:
    blocks = [
        nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 2000), nn.GELU(), nn.Linear(2000, 512))
        for _ in range(4)
    ]
    model = wrap(nn.Sequential(*blocks).to("cuda"))
    optimizer = torch.optim.AdamW(model.parameters())
    losses = []
    for step, batch in enumerate(torch.randn(8, 256, 512).to("cuda")):
        if step == 3:
            # DDP has replaced its first buckets, whose free waits for another stream.
            reset_peak()
        loss = nn.functional.mse_loss(model(batch).float(), batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    weights = [each.to_local() if sys.argv[1] == "fsdp" else each for each in model.parameters()]
    return {"losses": digest(losses), "weights": digest(weights), **requested()}


start()
torch.cuda.set_device(0)
with tempfile.TemporaryDirectory() as folder:
    distributed.init_process_group("nccl", f"file://{folder}/store", rank=0, world_size=1)
    same = train()
    distributed.destroy_process_group()
report(same)
