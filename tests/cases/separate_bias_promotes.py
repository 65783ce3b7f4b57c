"""Mixed precision saves much less memory than expected: after each hand-written linear layer the activations are fp32 again."""

import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train")


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.b = nn.Parameter(torch.randn(32, 32) / 6), nn.Parameter(torch.zeros(32))

    def forward(self, x):
        h = x @ self.w + self.b  # culprit
        return nn.functional.gelu(h)


class DenseFixed(Dense):
    def forward(self, x):
        h = nn.functional.linear(x, self.w.T, self.b)
        return nn.functional.gelu(h)


def _make(cls):
    torch.manual_seed(0)
    return nn.Sequential(*(cls() for _ in range(4))), (torch.randn(256, 32),)


def build():
    return _make(Dense)


def build_fixed():
    return _make(DenseFixed)


TRUTH = dict(
    kind="silent-promotion",
    symptom="slow",
    phase="forward",
    cause="bf16 plus an fp32 bias promotes to fp32, and the next matmul casts it down again.",
    fix="Use F.linear, or cast the bias to the activation's dtype.",
)
