"""Normalised embeddings are NaN in fp16 for an all-zero input row; fp32 gives zeros."""

import torch
from torch import nn

SETTINGS = dict(dtype="float16", mode="no_grad")


class Embed(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 8, bias=False)

    def forward(self, x):
        return nn.functional.normalize(self.proj(x), dim=-1)  # culprit


class EmbedFixed(Embed):
    def forward(self, x):
        return nn.functional.normalize(self.proj(x).float(), dim=-1)


def _make(cls):
    torch.manual_seed(0)
    x = torch.randn(4, 8)
    x[2] = 0
    return cls(), (x,)


def build():
    return _make(Embed)


def build_fixed():
    return _make(EmbedFixed)


TRUTH = dict(
    kind="eps-lost",
    symptom="nonfinite",
    phase="forward",
    cause="The default eps of 1e-12, not visible in the user's code, is 0 in fp16, giving 0/0.",
    fix="Normalise in fp32 or pass an eps that fp16 can hold.",
)
