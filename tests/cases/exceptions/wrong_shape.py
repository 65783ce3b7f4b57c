"""A wrong shape, in which precision has no part."""
import torch
from torch import nn

CHECK = "unrelated-exception"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 3)
    def run(x):
        return fc(x) + torch.ones(3 if fixed else 4)  # culprit
    return run, (torch.randn(5, 4),)
