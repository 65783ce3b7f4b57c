"""Regions for CUDA that do no harm on a CPU."""
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)

def build():
    torch.manual_seed(0)
    fc = nn.Linear(4, 4)
    def run(x):
        with torch.autocast("cuda", enabled=False):
            h = fc(x)
        with torch.autocast("cpu"), torch.autocast("cuda"):
            return fc(h)
    return run, (torch.randn(3, 4),)
