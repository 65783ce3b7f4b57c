"""A fourth power overflows, and the code's own assertion raises."""
import torch
from torch import nn

CHECK = "overflow"
RAISES = True
SETTINGS = dict(dtype="float16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 8)
    def run(x):
        h = fc(x)
        loss = ((h.float() if fixed else h) ** 4).mean().log()  # culprit
        assert torch.isfinite(loss), "diverged"
        return loss
    return run, (torch.randn(6, 8) * 40,)
