"""RMSNorm that upcasts, normalises and casts back. The round trip is needed: the squares would overflow fp16."""
import torch
from torch import nn

SETTINGS = dict(dtype="float16", mode="train")

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.gain = nn.Linear(16, 32), nn.Linear(32, 4), nn.Parameter(torch.ones(32))

    def forward(self, x):
        h = self.fc1(x)
        wide = h.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-8)
        return self.fc2(self.gain * wide.to(h.dtype))

def build():
    torch.manual_seed(0)
    return Net(), (torch.randn(4, 16) * 300,)
