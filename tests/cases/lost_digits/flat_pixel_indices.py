"""Flat indices up to 10,000 are computed in float16."""
import torch
from torch import nn

CHECK = "positions-in-half"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 2)
    def run(x, image):
        at = (fc(x).sigmoid() * 0 + x[:, :2].abs().clamp(max=1) * 99).round().to(torch.float32 if fixed else torch.float16)
        flat = at[:, 0] * 100 + at[:, 1]  # culprit
        return image.flatten()[flat.long()]
    return run, (torch.randn(40, 4), torch.randn(101, 100))
