"""A loss on the difference of two passes through one network."""
import torch
import torch.nn.functional as F
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train")

def build():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    return lambda x: F.mse_loss(net(x), net(x + 0.3 * torch.randn_like(x))), (torch.randn(16, 8),)
