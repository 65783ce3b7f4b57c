"""A checkpoint was saved in bfloat16 and loaded into a float32 model."""
import copy

import torch
from torch import nn

A = B = dict(dtype="bfloat16", mode="no_grad")


def build():
    torch.manual_seed(6)
    a = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 8))
    b, x = copy.deepcopy(a).bfloat16().float(), torch.randn(8, 16)
    return (a, (x,)), (b, (x,))


TRUTH = dict(verdict="identical", cause=None, modules=[], why="Autocast rounds the weights to the same numbers.")
