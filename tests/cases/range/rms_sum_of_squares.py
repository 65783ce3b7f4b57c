"""A hand-written RMS norm returns all zeros in fp16. Nothing is NaN and nothing is raised.

h * h overflows to inf and rsqrt(inf) is 0, which hides the overflow from any check on outputs. Fix: upcast before
squaring.
"""
import torch
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="no_grad")

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 32)

    def forward(self, x):
        h = self.fc(x)
        power = (h * h).mean(-1, keepdim=True)  # culprit
        return h * torch.rsqrt(power + 1e-5)

class NetFixed(Net):
    def forward(self, x):
        h = self.fc(x).float()
        power = (h * h).mean(-1, keepdim=True)
        return h * torch.rsqrt(power + 1e-5)

def build(fixed=False):
    torch.manual_seed(0)
    cls = NetFixed if fixed else Net
    return cls(), (torch.randn(4, 16) * 500,)
