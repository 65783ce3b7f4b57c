"""Turning mixed precision on changes neither speed nor memory: everything still runs in fp32.

The region is for cuda and the tensors are on cpu, so nothing is cast. Fix: use x.device.type.
"""
import torch
from torch import nn

CHECK = "autocast-wrong-device"
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))

    def forward(self, x):
        with torch.autocast("cuda", dtype=torch.bfloat16):  # culprit
            return self.mlp(x)

class NetFixed(Net):
    def forward(self, x):
        with torch.autocast(x.device.type, dtype=torch.bfloat16):
            return self.mlp(x)

def build(fixed=False):
    torch.manual_seed(0)
    cls = NetFixed if fixed else Net
    return cls(), (torch.randn(8, 16),)
