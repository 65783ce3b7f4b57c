"""The gradients of 6,000 lookups of four rows are summed in bfloat16.

After the report apache/mxnet#17703.
"""
import torch
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    stored = torch.float32 if fixed else torch.bfloat16
    net = nn.ModuleDict({"kinds": nn.Embedding(4, 8), "out": nn.Linear(8, 2)}).to(torch.bfloat16)
    def run(kinds):
        rows = net["kinds"].weight.to(stored)[kinds]  # culprit
        return net["out"](rows.to(torch.bfloat16)).float().mean()
    return run, (torch.randint(4, (6000,)),)
