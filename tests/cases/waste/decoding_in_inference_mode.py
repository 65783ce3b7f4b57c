"""Inference mode turns the weight cache off, so each step casts the weights again."""
import torch
from torch import nn

CHECK = "repeated-cast"
SETTINGS = dict(dtype="bfloat16", mode="inference")

def build(fixed=False):
    torch.manual_seed(0)
    cell = nn.GRUCell(16, 16).to(torch.bfloat16 if fixed else torch.float32)
    def run(h):
        for _ in range(10):
            h = cell(h, h)  # culprit
        return h
    return run, (torch.randn(1, 16),)
