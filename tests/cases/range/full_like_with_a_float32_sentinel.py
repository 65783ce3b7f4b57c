"""`full_like` of a float16 tensor is given -9e15."""
import torch
from torch import nn

CHECK = "constant-out-of-range"
RAISES = True
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 5)
    def run(x):
        h = fc(x)
        floor = torch.full_like(h, -6e4 if fixed else -9e15)  # culprit
        return torch.where(h > 0, h, floor).softmax(-1)
    return run, (torch.randn(3, 4),)
