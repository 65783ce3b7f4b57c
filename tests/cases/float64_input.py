"""A batch made with NumPy fails under autocast with Double against Half, though the user expected autocast to convert it."""

import numpy as np
import torch
from torch import nn

SETTINGS = dict(dtype="float16", mode="no_grad")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 4, 3)

    def forward(self, signal):
        return self.conv(signal)  # culprit


def build():
    torch.manual_seed(0)
    return Net(), (torch.from_numpy(np.sin(np.arange(16))).view(1, 1, 16),)  # culprit


def build_fixed():
    torch.manual_seed(0)
    return Net(), (torch.from_numpy(np.sin(np.arange(16))).float().view(1, 1, 16),)


TRUTH = dict(
    kind="float64-not-cast",
    symptom="exception",
    phase="forward",
    cause="Autocast leaves float64 alone while it casts the weights.",
    fix="Convert the input to float32.",
)
