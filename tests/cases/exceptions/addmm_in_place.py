"""Autocast does not cast for `addmm_`."""
import torch
from torch import nn

CHECK = "in-place-or-out"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc, w = nn.Linear(6, 6), torch.randn(6, 6)
    def run(x):
        h = fc(x)
        return h.addmm(x, w) if fixed else h.addmm_(x, w)  # culprit
    return run, (torch.randn(4, 6),)
