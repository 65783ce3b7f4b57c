"""Masking padding with -1e9 raises an overflow error in fp16.

-1e9 does not fit the fp16 scores. Fix: use torch.finfo(scores.dtype).min.
"""
import torch

CHECK = "constant-out-of-range"
RAISES = True
SETTINGS = dict(dtype="float16", mode="train")

def attend(q, k, v, pad):
    scores = q @ k.mT / 4
    scores = scores.masked_fill(pad[:, None], -1e9)  # culprit
    return scores.softmax(-1) @ v

def attend_fixed(q, k, v, pad):
    scores = q @ k.mT / 4
    scores = scores.masked_fill(pad[:, None], torch.finfo(scores.dtype).min)
    return scores.softmax(-1) @ v

def build(fixed=False):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 5, 16, requires_grad=True) for _ in range(3))
    return attend_fixed if fixed else attend, (q, k, v, torch.arange(5) >= torch.tensor([[5], [3]]))
