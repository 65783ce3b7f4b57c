"""Compiled in inference mode, instance_norm reaches the backend as view + batch norm + view. That is no AMP fault: the
tool should show which line the pieces came from and raise no alarm.
"""
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="inference")

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 3, 1), nn.InstanceNorm2d(3)

    def forward(self, img):
        return self.norm(self.conv(img))

def build():
    torch.manual_seed(0)
    return Net().eval(), (torch.randn(2, 2, 6, 6),)
