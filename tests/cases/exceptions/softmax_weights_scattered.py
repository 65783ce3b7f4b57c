"""CUDA's float32 softmax is scattered into a float16 buffer."""
import torch
from torch import nn

CHECK = "dtype-mismatch"
RAISES = True
SETTINGS = dict(dtype="float16", mode="train", rules="cuda")

def build(fixed=False):
    torch.manual_seed(0)
    gate = nn.Linear(4, 6)
    def run(x):
        logits = gate(x)
        top, at = logits.topk(2)
        weights = top.softmax(-1)
        gates = torch.zeros_like(logits)  # culprit
        gates.scatter_(1, at, weights.to(gates.dtype) if fixed else weights)  # culprit
        return gates * logits
    return run, (torch.randn(3, 4),)
