"""The squares of activations near 1e-4 are lost below float16's range."""
import torch
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 16, bias=False)
    def run(x):
        h = fc(x).float() if fixed else fc(x)
        power = h.square().mean(-1, keepdim=True)  # culprit
        return h.float() * torch.rsqrt(power.float() + 1e-12)
    return run, (torch.randn(6, 8) * 3e-4,)
