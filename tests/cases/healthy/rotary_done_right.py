"""Rotary angles at long positions are computed with autocast off."""
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train", rules="cuda")

def build():
    torch.manual_seed(0)
    fc = nn.Linear(8, 8)
    def run(x, positions):
        q = fc(x)
        with torch.autocast(x.device.type, enabled=False):
            angles = positions[:, None].float() @ (1e4 ** -torch.linspace(0, 1, 8))[None]
        return q * angles.cos().to(q.dtype) + q.roll(1, -1) * angles.sin().to(q.dtype)
    return run, (torch.randn(16, 8), torch.arange(8000, 8016))
