"""An input near 3e5 overflows when autocast casts it."""
import torch
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8))
    def run(x):
        return fc(x / 1e5 if fixed else x)  # culprit
    return run, (torch.rand(5, 3) * 3e5,)
