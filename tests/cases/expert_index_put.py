"""A top-1 mixture-of-experts layer raises an index-put dtype error as soon as autocast is on."""

import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train")


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

    def forward(self, tokens, route):
        merged = torch.zeros_like(tokens)  # culprit
        for i, expert in enumerate(self.experts):
            mine = route == i
            merged[mine] = expert(tokens[mine])  # culprit
        return merged


class ExpertsFixed(Experts):
    def forward(self, tokens, route):
        merged = torch.zeros_like(tokens)
        for i, expert in enumerate(self.experts):
            mine = route == i
            merged[mine] = expert(tokens[mine]).to(merged.dtype)
        return merged


def _make(cls):
    torch.manual_seed(0)
    return cls(), (torch.randn(10, 8), torch.arange(10) % 2)


def build():
    return _make(Experts)


def build_fixed():
    return _make(ExpertsFixed)


TRUTH = dict(
    kind="uncast-op-dtype-mismatch",
    symptom="exception",
    phase="forward",
    cause="The buffer follows the fp32 input, the expert returns bf16, and index_put_ neither casts nor promotes.",
    fix="Cast the source to the destination's dtype.",
)
