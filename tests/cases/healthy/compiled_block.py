"""A compiled block with a norm and dropout."""
import torch
from torch import nn

SETTINGS = dict(dtype="float16", mode="train", rules="cuda")
BACKEND = "aot_eager"

def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(0.1), nn.Linear(8, 2)), (torch.randn(6, 8),)
