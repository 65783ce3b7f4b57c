"""`autograd.grad` within the region differentiates a float32 block in float16."""
import torch
from torch import nn

CHECK = "backward-inside-autocast"
SETTINGS = dict(dtype="float16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    critic = nn.Linear(4, 1)
    def run(x):
        with torch.autocast("cpu", torch.float16, enabled=not fixed):  # culprit
            with torch.autocast("cpu", enabled=False):
                score = critic(x).sum() * 1e6  # culprit
            (slope,) = torch.autograd.grad(score, x, create_graph=True)  # culprit
        return slope.norm() * 1e-6
    return run, (torch.randn(3, 4, requires_grad=True),)
