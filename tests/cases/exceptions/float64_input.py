"""A batch made with NumPy fails under autocast with Double against Half, though the user expected autocast to convert
it.

Autocast leaves float64 alone while it casts the weights. Fix: convert the input to float32.
"""
import numpy as np
import torch
from torch import nn

CHECK = "float64-operand"
RAISES = True
SETTINGS = dict(dtype="float16", mode="no_grad")

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 4, 3)

    def forward(self, signal):
        return self.conv(signal)  # culprit

def build(fixed=False):
    torch.manual_seed(0)
    if fixed:
        return Net(), (torch.from_numpy(np.sin(np.arange(16))).float().view(1, 1, 16),)
    return Net(), (torch.from_numpy(np.sin(np.arange(16))).view(1, 1, 16),)  # culprit
