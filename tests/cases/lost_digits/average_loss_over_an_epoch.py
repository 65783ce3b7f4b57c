"""A stored bfloat16 total of 4,096 is not changed by a loss of 2.

After the report pytorch/xla#2425.
"""
import torch
from torch import nn

CHECK = "update-rounds-away"
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    stored = torch.float32 if fixed else torch.bfloat16
    meter = nn.Module()
    meter.register_buffer("total", torch.tensor(4096.0, dtype=stored))
    def run(loss):
        meter.total = meter.total + loss  # culprit
        return meter.total / 2000
    return run, (torch.tensor(2.0, dtype=torch.bfloat16),)
