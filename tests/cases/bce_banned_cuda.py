"""On a GPU, sigmoid followed by BCELoss is refused under autocast. CPU autocast accepts it."""

import torch
from torch import nn

SETTINGS = dict(dtype="float16", mode="train", rules="cuda")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.criterion = nn.Linear(8, 1), nn.BCELoss()

    def forward(self, x, y):
        p = self.fc(x).sigmoid()  # culprit
        return self.criterion(p, y)  # culprit


class NetFixed(Net):
    def forward(self, x, y):
        return nn.functional.binary_cross_entropy_with_logits(self.fc(x), y)


def _make(cls):
    torch.manual_seed(0)
    return cls(), (torch.randn(6, 8), torch.rand(6, 1).round())


def build():
    return _make(Net)


def build_fixed():
    return _make(NetFixed)


TRUTH = dict(
    kind="banned-op",
    symptom="exception",
    phase="forward",
    cause="CUDA autocast refuses binary_cross_entropy.",
    fix="Drop the sigmoid and use the with-logits loss.",
)
