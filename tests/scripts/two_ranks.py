"""Three steps under DDP or FSDP2. In the second, rank 1 alone gets a batch that overflows float16."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 6), nn.Linear(6, 4)

    def forward(self, x):
        hidden = self.first(x)
        energy = hidden * hidden  # culprit
        return self.last(energy).float().square().mean()


kind = sys.argv[1]
dist.init_process_group("gloo")
torch.manual_seed(0)
model = Model()
if kind == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
else:
    options = {"mesh": init_device_mesh("cpu", (2,)), "mp_policy": MixedPrecisionPolicy(torch.float16, torch.float32)}
    for part in (model.first, model):
        fully_shard(part, **options)
optimizer = torch.optim.AdamW(model.parameters())
for step in (1, 2, 3):
    x = torch.randn(4, 8) * (2000 if (step, dist.get_rank()) == (2, 1) else 1)
    with torch.autocast("cpu", torch.float16, enabled=kind == "ddp"):
        loss = model(x)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
dist.barrier()
print(f"rank {dist.get_rank()} is done")
time.sleep(0.5)  # A Gloo thread that still holds a tensor when Python exits aborts the process: pytorch#190489.
dist.destroy_process_group()
