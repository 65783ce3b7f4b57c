"""Masking padding with -1e9 raises an overflow error in fp16."""

import torch

SETTINGS = dict(dtype="float16", mode="train")


def attend(q, k, v, pad):
    scores = q @ k.mT / 4
    scores = scores.masked_fill(pad[:, None], -1e9)  # culprit
    return scores.softmax(-1) @ v


def attend_fixed(q, k, v, pad):
    scores = q @ k.mT / 4
    scores = scores.masked_fill(pad[:, None], torch.finfo(scores.dtype).min)
    return scores.softmax(-1) @ v


def _args():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 5, 16, requires_grad=True) for _ in range(3))
    return q, k, v, torch.arange(5) >= torch.tensor([[5], [3]])


def build():
    return attend, _args()


def build_fixed():
    return attend_fixed, _args()


TRUTH = dict(
    kind="constant-out-of-range",
    symptom="exception",
    phase="forward",
    cause="-1e9 does not fit the fp16 scores.",
    fix="Use torch.finfo(scores.dtype).min.",
)
