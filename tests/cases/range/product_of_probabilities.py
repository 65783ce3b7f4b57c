"""A product of 60 probabilities is zero in float16, and is divided by."""
import torch
from torch import nn

CHECK = "underflow"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 60)
    def run(x):
        p = fc(x).sigmoid()
        joint = (p.float() if fixed else p).cumprod(-1)[:, -1]  # culprit
        return joint / joint.sum()  # culprit
    return run, (torch.randn(4, 8),)
