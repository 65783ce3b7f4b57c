"""A float64 table promotes a bfloat16 activation."""
import torch
from torch import nn

CHECK = "promotion"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 64)
    def run(x, table):
        return (fc(x) + (table.bfloat16() if fixed else table)).tanh()  # culprit
    return run, (torch.randn(32, 8), torch.randn(64, dtype=torch.float64))
