"""With `cache_enabled=False`, each step of a loop casts the weights again."""
import torch
from torch import nn

CHECK = "repeated-cast"
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    cell = nn.Linear(48, 48)
    def run(h):
        with torch.autocast("cpu", cache_enabled=fixed):  # culprit
            for _ in range(9):
                h = cell(h).tanh()  # culprit
        return h
    return run, (torch.randn(2, 48),)
