"""A layer kept in fp32 on purpose gets inf gradients when backward is called inside the autocast block."""

import torch
from torch import nn

SETTINGS = dict(dtype="float16", mode="train", autocast=False)


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 1)

    def loss(self, x, y):
        with torch.autocast("cpu", enabled=False):
            return nn.functional.mse_loss(self.head(x), y)  # culprit

    def forward(self, x, y):
        with torch.autocast("cpu", dtype=torch.float16):  # culprit
            self.loss(x, y).backward()  # culprit
        return self.head.bias.sum()


class StepFixed(Step):
    def forward(self, x, y):
        with torch.autocast("cpu", dtype=torch.float16):
            loss = self.loss(x, y)
        loss.backward()
        return self.head.bias.sum()


def _make(cls):
    torch.manual_seed(0)
    return cls(), (torch.rand(4, 8) * 200, torch.rand(4, 1) * 5000)


def build():
    return _make(Step)


def build_fixed():
    return _make(StepFixed)


TRUTH = dict(
    kind="backward-inside-autocast",
    symptom="nonfinite",
    phase="backward",
    cause="The backward matmuls follow the state at the backward() call, so the fp32 island is differentiated in fp16.",
    fix="Call backward after leaving the region.",
)
