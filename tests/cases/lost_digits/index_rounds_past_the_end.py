"""The index 999 rounds to 1,000 in bfloat16, which is past the end of its table."""
import torch
from torch import nn

CHECK = "positions-in-half"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc, table = nn.Linear(4, 1), torch.randn(1000, 3)
    def run(x, steps):
        h = fc(x)
        steps = steps if fixed else steps.type_as(h)  # culprit
        return h * table[steps.long()]
    return run, (torch.randn(3, 4), torch.tensor([999, 10, 500]))
