"""A hand-written RMS norm returns all zeros in fp16. Nothing is NaN and nothing is raised."""

import torch
from torch import nn

SETTINGS = dict(dtype="float16", mode="no_grad")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 32)

    def forward(self, x):
        h = self.fc(x)
        power = (h * h).mean(-1, keepdim=True)  # culprit
        return h * torch.rsqrt(power + 1e-5)


class NetFixed(Net):
    def forward(self, x):
        h = self.fc(x).float()
        power = (h * h).mean(-1, keepdim=True)
        return h * torch.rsqrt(power + 1e-5)


def _make(cls):
    torch.manual_seed(0)
    return cls(), (torch.randn(4, 16) * 500,)


def build():
    return _make(Net)


def build_fixed():
    return _make(NetFixed)


TRUTH = dict(
    kind="fp16-overflow",
    symptom="inaccurate",
    phase="forward",
    cause="h * h overflows to inf and rsqrt(inf) is 0, which hides the overflow from any check on outputs.",
    fix="Upcast before squaring.",
)
