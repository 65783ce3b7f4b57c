"""An eps of 1e-12 is zero in float16, so `sqrt` has an infinite gradient."""
import torch
from torch import nn

CHECK = "eps-lost"
SETTINGS = dict(dtype="float16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 4)
    def run(x):
        z = fc(x).float() if fixed else fc(x)
        squares = (z[:, None] - z[None]).pow(2).sum(-1)
        squares = squares + 1e-12  # culprit
        return squares.sqrt().mean()
    return run, (torch.randn(5, 4),)
