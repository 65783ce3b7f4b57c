"""The norm within `F.normalize` overflows, so the result is all zeros."""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 256)
    def run(x):
        h = fc(x)
        return F.normalize(h.float() if fixed else h, dim=-1)  # culprit
    return run, (torch.randn(4, 8) * 1.2e4,)
