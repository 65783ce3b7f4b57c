"""Autocast undoes the `.float()` before a router's product."""
import torch
from torch import nn

CHECK = "upcast-undone"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc, gate = nn.Linear(8, 8), torch.randn(8, 6) * 0.2 + 30
    def run(x):
        h = fc(x).abs()
        with torch.autocast("cpu", enabled=not fixed):
            logits = h.float() @ gate  # culprit
        return logits.softmax(-1)
    return run, (torch.randn(32, 8),)
