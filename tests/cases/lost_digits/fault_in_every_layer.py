"""Six layers run the same line, which takes a variance as a difference in bfloat16."""
import torch
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(32, 32)
        def forward(self, x):
            h = self.fc(x) + 5
            h = h.float() if fixed else h
            spread = h.square().mean(-1, keepdim=True) - h.mean(-1, keepdim=True).square()  # culprit
            return (h - h.mean(-1, keepdim=True)) * spread.clamp(min=1e-2).rsqrt()
    return nn.Sequential(*(Norm() for _ in range(6))), (torch.randn(8, 32),)
