"""A bfloat16 product is given a float32 `out=`."""
import torch
from torch import nn

CHECK = "in-place-or-out"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 4)
    def run(x):
        h = fc(x)
        out = torch.empty(3, 3, dtype=h.dtype if fixed else None)  # culprit
        return torch.matmul(h, h.T, out=out)  # culprit
    return run, (torch.randn(3, 4),)
