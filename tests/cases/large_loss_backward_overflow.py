"""Regression on raw targets has a finite fp32 loss, yet the weight gradients are inf or NaN."""

import torch
from torch import nn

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


def _make(cls):
    torch.manual_seed(0)
    return cls(), (torch.randn(4, 8), 5e5 + torch.rand(4, 1) * 5e5)


def build():
    return _make(Net)


def build_fixed():
    return _make(NetFixed)


TRUTH = dict(
    kind="fp16-overflow",
    symptom="nonfinite",
    phase="backward",
    cause="The loss gradient is above 65504 when it is cast back to the prediction's fp16.",
    fix="Normalise the targets, scale the loss down, or use bf16.",
)
