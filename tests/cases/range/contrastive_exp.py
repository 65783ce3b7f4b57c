"""Similarities over a temperature of 0.05 overflow in `exp`."""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 8)
    def run(x):
        z = F.normalize(fc(x), dim=-1)
        logits = z @ z.T / 0.05
        e = (logits.float() if fixed else logits).exp()  # culprit
        return -(e.diagonal() / e.sum(-1)).log().mean()
    return run, (torch.randn(6, 8),)
