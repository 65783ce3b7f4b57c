"""The mean validation error is far too low in bf16, and gets lower the more batches there are.

Once the bf16 total reaches 256, adding a value below 1 no longer changes it. Fix: accumulate in fp32.
"""
import torch

CHECK = "accumulation-stalls"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def evaluate(x, w):
    losses = (x @ w).abs().mean(-1)
    total = 0
    for loss in losses.unbind():
        total = total + loss  # culprit
    return total / len(losses)

def evaluate_fixed(x, w):
    losses = (x @ w).abs().mean(-1)
    total = 0
    for loss in losses.float().unbind():
        total = total + loss
    return total / len(losses)

def build(fixed=False):
    torch.manual_seed(0)
    return evaluate_fixed if fixed else evaluate, (torch.randn(600, 16), torch.randn(16, 16) / 4)
