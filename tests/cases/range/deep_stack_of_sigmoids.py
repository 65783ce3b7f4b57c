"""The gradient shrinks through seven sigmoids until float16 loses it."""
import torch
from torch import nn

CHECK = "gradient-underflow"
SETTINGS = dict(dtype="float16", mode="train")
FIXED_SETTINGS = dict(loss_scale=2.0**14)

def build(fixed=False):
    torch.manual_seed(0)
    net = nn.Sequential(*(m for _ in range(7) for m in (nn.Linear(8, 8), nn.Sigmoid())))
    def run(x):
        return net(x).float().mean()  # culprit
    return run, (torch.randn(32, 8),)
