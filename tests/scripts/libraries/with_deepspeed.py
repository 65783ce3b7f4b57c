"""DeepSpeed on one CPU rank, at the ZeRO stage that the second argument gives.

It trains in float16, from a loss scale that is too high, or with a third argument in bfloat16, which skips no step.
"""

import os
import sys

import common
import torch
from torch import nn

os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", LOCAL_SIZE="1", DS_ACCELERATOR="cpu")
if not torch.distributed.is_initialized():
    torch.distributed.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=0, world_size=1)

import deepspeed
import deepspeed.comm.torch

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # Spares a C++ build.
accelerator = deepspeed.accelerator.get_accelerator()
accelerator.is_fp16_supported = lambda: True
accelerator.supported_dtypes = lambda: [torch.float, torch.half, torch.bfloat16]

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), common.Spice(), nn.Linear(32, 4))
config = {
    "train_batch_size": 16,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {"stage": int(sys.argv[2]), "reduce_bucket_size": 10000, "allgather_bucket_size": 10000},
    "zero_allow_untested_optimizer": True,
}
dtype = torch.bfloat16 if sys.argv[3:] else torch.float16
config |= {"bf16": {"enabled": True}} if sys.argv[3:] else {"fp16": {"enabled": True, "initial_scale_power": 20}}
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=False)
for batch in range(2 * (6 if sys.argv[1] == "faulty" else 55)):
    model[1].is_on = common.is_bad(batch // 2 + 1) and batch % 2 == 1
    engine.backward(nn.functional.cross_entropy(engine(torch.randn(8, 16).to(dtype)).float(), torch.randint(4, (8,))))
    engine.step()
common.save(model.parameters())
