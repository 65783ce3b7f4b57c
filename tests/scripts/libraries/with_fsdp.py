"""FSDP on two ranks, in the version that the second argument gives, from a loss scale that is too high."""

import sys

import common
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

if not torch.distributed.is_initialized():
    torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), spice := common.Spice(), nn.Linear(8, 2))
if sys.argv[2] == "1":
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
else:
    fully_shard(model, mesh=torch.distributed.device_mesh.init_device_mesh("cpu", (2,)))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
scaler = (ShardedGradScaler if sys.argv[2] == "1" else torch.amp.GradScaler)("cpu", init_scale=2.0**18)
torch.manual_seed(torch.distributed.get_rank())
for step in range(1, 9):
    spice.is_on = common.is_bad(step) and torch.distributed.get_rank() == 1
    with torch.autocast("cpu", torch.float16):
        loss = model(torch.randn(4, 8)).float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
common.save(model.parameters())
