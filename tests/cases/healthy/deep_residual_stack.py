"""A bfloat16 residual stream through 24 layers."""
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train")

def build():
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.ReLU()) for _ in range(24))
    def run(x):
        x = x.bfloat16()
        for layer in layers:
            x = x + 0.1 * layer(x)
        return x.float().pow(2).mean()
    return run, (torch.randn(8, 16),)
