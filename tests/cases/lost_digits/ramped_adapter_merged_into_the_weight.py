"""A small adapter is added to a bfloat16 weight, which swallows it.

After the report kyegomez/SingLoRA#6.
"""
import torch
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    base, a = torch.randn(32, 32).to(torch.bfloat16) / 5, nn.Parameter(torch.randn(32, 4).to(torch.bfloat16) / 8)
    def run(x):
        delta = 0.002 * (a @ a.T)
        if fixed:
            return (x @ delta).float()
        adapted = x @ (base + delta)  # culprit
        return adapted.float() - (x @ base).float()  # culprit
    return run, (torch.randn(16, 32).to(torch.bfloat16),)
