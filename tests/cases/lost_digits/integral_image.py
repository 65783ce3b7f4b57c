"""Window sums are differences of a long bfloat16 running sum."""
import torch
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(1, 1)
    def run(x):
        h = fc(x).sigmoid()
        totals = (h.float() if fixed else h).cumsum(0)  # culprit
        return totals[4:] - totals[:-4]  # culprit
    return run, (torch.randn(1500, 1),)
