"""On a GPU, sigmoid followed by BCELoss is refused under autocast. CPU autocast accepts it.

CUDA autocast refuses binary_cross_entropy. Fix: drop the sigmoid and use the with-logits loss.
"""
import torch
from torch import nn

CHECK = "banned-op"
RAISES = True
SETTINGS = dict(dtype="float16", mode="train", rules="cuda")

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.criterion = nn.Linear(8, 1), nn.BCELoss()

    def forward(self, x, y):
        p = self.fc(x).sigmoid()  # culprit
        return self.criterion(p, y)  # culprit

class NetFixed(Net):
    def forward(self, x, y):
        return nn.functional.binary_cross_entropy_with_logits(self.fc(x), y)

def build(fixed=False):
    torch.manual_seed(0)
    cls = NetFixed if fixed else Net
    return cls(), (torch.randn(6, 8), torch.rand(6, 1).round())
