"""A loss with a weight of 1e-6 has no float16 gradient without a loss scale."""
import torch
from torch import nn

CHECK = "gradient-underflow"
SETTINGS = dict(dtype="float16", mode="train", rules="cuda")
FIXED_SETTINGS = dict(loss_scale=65536.0)

def build(fixed=False):
    torch.manual_seed(0)
    main, aux = nn.Linear(8, 4), nn.Linear(8, 64)
    def run(x):
        side = aux(x).float().pow(2).mean()  # culprit
        return main(x).float().pow(2).mean() + 1e-6 * side  # culprit
    return run, (torch.randn(32, 8),)
