"""The variance of raw samples overflows, and dividing by it gives zeros."""
import torch
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    conv = nn.Conv1d(1, 2, 3)
    def run(x):
        h = conv(x).float() if fixed else conv(x)
        spread = h.var(-1, keepdim=True)  # culprit
        return (h - h.mean(-1, keepdim=True)) / (spread + 1e-5).sqrt()
    return run, (torch.randn(1, 1, 64) * 3000,)
