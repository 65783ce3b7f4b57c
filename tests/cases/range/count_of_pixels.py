"""A count of 80,000 pixels is summed in float16."""
import torch
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(1, 1)
    def run(x):
        p = fc(x).sigmoid()
        p = p.float() if fixed else p
        valid = (x > -3).to(p.dtype).sum()  # culprit
        return (p / 1000).sum() / valid * 1000
    return run, (torch.randn(80000, 1),)
