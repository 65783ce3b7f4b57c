"""Regression on raw targets has a finite fp32 loss, yet the weight gradients are inf or NaN.

The loss gradient is above 65504 when it is cast back to the prediction's fp16. Fix: normalise the targets, scale the
loss down, or use bf16.
"""
import torch
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="train")

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(8, 16), nn.Linear(16, 1)

    def forward(self, x, price):
        guess = self.fc2(self.fc1(x).tanh())  # culprit
        return nn.functional.mse_loss(guess, price)  # culprit

class NetFixed(Net):
    def forward(self, x, price):
        guess = self.fc2(self.fc1(x).tanh())
        return nn.functional.mse_loss(guess, price / 1e6)

def build(fixed=False):
    torch.manual_seed(0)
    cls = NetFixed if fixed else Net
    return cls(), (torch.randn(4, 8), 5e5 + torch.rand(4, 1) * 5e5)
