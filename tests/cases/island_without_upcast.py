"""Switching autocast off around a sensitive layer makes that layer raise a dtype error."""

import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.gate = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        h = self.body(x).tanh()
        with torch.autocast("cpu", enabled=False):  # culprit
            return self.gate(h).logsumexp(-1)  # culprit


class NetFixed(Net):
    def forward(self, x):
        h = self.body(x).tanh()
        with torch.autocast("cpu", enabled=False):
            return self.gate(h.float()).logsumexp(-1)


def _make(cls):
    torch.manual_seed(0)
    return cls(), (torch.randn(4, 8),)


def build():
    return _make(Net)


def build_fixed():
    return _make(NetFixed)


TRUTH = dict(
    kind="low-precision-tensor-outside-autocast",
    symptom="exception",
    phase="forward",
    cause="Disabling autocast does not upcast tensors made before; a bf16 activation meets fp32 weights.",
    fix="Call .float() on what enters the region.",
)
