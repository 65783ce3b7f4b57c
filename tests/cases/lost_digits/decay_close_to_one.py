"""A decay of about 0.999 is rounded to bfloat16, and applied 200 times."""
import torch
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 8)
    def run(x):
        rate = fc(x).sigmoid() * 2e-3
        keep = torch.exp(-(rate.float() if fixed else rate))  # culprit
        state = torch.ones(3, 8)
        for _ in range(200):
            state = state * keep
        return state
    return run, (torch.randn(3, 4),)
