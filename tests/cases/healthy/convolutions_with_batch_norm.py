"""Convolutions with batch norm, dropout and pooling."""
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train")

def build():
    torch.manual_seed(0)
    blocks = [m for _ in range(4) for m in (nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.1))]
    return nn.Sequential(*blocks, nn.MaxPool2d(2), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)), (torch.randn(4, 4, 8, 8),)
