"""A bfloat16 running mean does not move under `lerp_` with a small weight."""
import torch
from torch import nn

CHECK = "update-rounds-away"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    class Tracker(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 16)
            self.register_buffer("centre", torch.full((16,), 3.0, dtype=torch.float32 if fixed else torch.bfloat16))
        def forward(self, x):
            for row in x:
                self.centre.lerp_(self.fc(row).to(self.centre.dtype) + 5, 0.002)  # culprit
            return self.centre.clone()
    return Tracker(), (torch.randn(120, 4),)
