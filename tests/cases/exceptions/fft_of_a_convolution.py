"""`rfft` has no kernel for bfloat16."""
import torch
from torch import nn

CHECK = "no-half-kernel"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="no_grad", rules="cuda")

def build(fixed=False):
    torch.manual_seed(0)
    conv = nn.Conv1d(2, 2, 3)
    def run(x):
        h = conv(x)
        return torch.fft.rfft(h.float() if fixed else h).abs()  # culprit
    return run, (torch.randn(1, 2, 18),)
