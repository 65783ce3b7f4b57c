"""A port from another framework trains alike and validates worse."""
import copy

import torch
from torch import nn

A = B = dict(dtype="float16", mode="train")


def build():
    torch.manual_seed(3)
    a = nn.Sequential(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.SiLU(), nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8), nn.SiLU())
    b, x = copy.deepcopy(a), torch.randn(6, 4, 20)
    b[4].momentum = 0.9
    return (a, (x,)), (b, (x,))


TRUTH = dict(verdict="differs", cause="logic", modules=["4"], why="The other framework's momentum is one minus torch's.")
