"""An overflow is clamped to the largest float16, so the result is finite and wrong."""
import torch
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 8)
    def run(x):
        h = fc(x)
        wide = (h.float() if fixed else h) * 300  # culprit
        wide = wide.clamp(-torch.finfo(wide.dtype).max, torch.finfo(wide.dtype).max)  # culprit
        return wide / 300
    return run, (torch.randn(6, 8) * 500,)
