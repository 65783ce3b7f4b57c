"""The mean validation error is far too low in bf16, and gets lower the more batches there are."""

import torch

SETTINGS = dict(dtype="bfloat16", mode="no_grad")


def evaluate(x, w):
    losses = (x @ w).abs().mean(-1)
    total = 0
    for loss in losses.unbind():
        total = total + loss  # culprit
    return total / len(losses)


def evaluate_fixed(x, w):
    losses = (x @ w).abs().mean(-1)
    total = 0
    for loss in losses.float().unbind():
        total = total + loss
    return total / len(losses)


def _args():
    torch.manual_seed(0)
    return torch.randn(600, 16), torch.randn(16, 16) / 4


def build():
    return evaluate, _args()


def build_fixed():
    return evaluate_fixed, _args()


TRUTH = dict(
    kind="low-precision-accumulation",
    symptom="inaccurate",
    phase="forward",
    cause="Once the bf16 total reaches 256, adding a value below 1 no longer changes it.",
    fix="Accumulate in fp32.",
)
