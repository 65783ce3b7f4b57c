"""The gradient of `log(p)` is beyond float16 for a tiny `p`."""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="train", rules="cuda")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 4)
    def run(x):
        h = fc(x) - 12
        return -(F.logsigmoid(h) if fixed else torch.log(h.sigmoid())).sum()  # culprit
    return run, (torch.randn(6, 8),)
