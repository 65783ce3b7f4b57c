"""Activation checkpointing is switched on for a model with dropout."""
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

A = dict(dtype="bfloat16")
B = dict(dtype="bfloat16")


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.floors = nn.ModuleList(nn.Sequential(nn.Linear(24, 24), nn.Dropout(0.2), nn.GELU()) for _ in range(3))

    def forward(self, x, target, saves_memory):
        for floor in self.floors:
            x = x + (checkpoint(floor, x, use_reentrant=False) if saves_memory else floor(x))
        return F.mse_loss(x, target)


def build():
    torch.manual_seed(10)
    model, x, target = Tower(), torch.randn(16, 24), torch.randn(16, 24)
    return (model, (x, target, False)), (model, (x, target, True))


TRUTH = dict(verdict="identical", cause=None, modules=[])
