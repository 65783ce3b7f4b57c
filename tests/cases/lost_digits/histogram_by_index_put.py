"""`index_put_` adds up 4,000 weights in two bfloat16 bins."""
import torch
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(2, 1)
    def run(x, bins):
        weights = fc(x).sigmoid().squeeze(-1)
        weights = weights.float() if fixed else weights
        totals = weights.new_zeros(2)  # culprit
        return totals.index_put_((bins,), weights, accumulate=True)  # culprit
    return run, (torch.randn(4000, 2), torch.randint(2, (4000,)))
