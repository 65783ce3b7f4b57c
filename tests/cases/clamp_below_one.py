"""A noisy-or loss looks normal in bf16, and one backward pass fills the weights' gradients with NaN."""

import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train")


class AnyOf(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 3)

    def forward(self, x):
        p = self.fc(x).sigmoid()
        p = p.clamp(max=1 - 1e-6)  # culprit
        none = torch.log1p(-p).sum(-1)  # culprit
        return (1 - none.exp()).mean()


class AnyOfFixed(AnyOf):
    def forward(self, x):
        p = self.fc(x).float().sigmoid()
        p = p.clamp(max=1 - 1e-6)
        none = torch.log1p(-p).sum(-1)
        return (1 - none.exp()).mean()


def _make(cls):
    torch.manual_seed(0)
    x = torch.randn(12, 8)
    x[:3] *= 14
    return cls(), (x,)


def build():
    return _make(AnyOf)


def build_fixed():
    return _make(AnyOfFixed)


TRUTH = dict(
    kind="eps-lost",
    symptom="nonfinite",
    phase="backward",
    cause="1 - 1e-6 is exactly 1 in bf16, so the clamp lets p = 1 through to log1p(-p).",
    fix="Upcast before the sigmoid and clamp.",
)
