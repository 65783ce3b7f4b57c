"""Autocast does not cache `w.T`, so each step casts it again."""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "repeated-cast"
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    w = nn.Parameter(torch.randn(48, 48) / 7)
    def run(h):
        for _ in range(9):
            h = F.linear(h, w).tanh() if fixed else (h @ w.T).tanh()  # culprit
        return h
    return run, (torch.randn(2, 48),)
