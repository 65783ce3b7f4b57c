"""The areas of boxes up to 900 pixels wide overflow, and are divided by."""
import torch
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 2)
    def run(x):
        size = fc(x).sigmoid() * 900
        size = size.float() if fixed else size
        area = size[:, 0] * size[:, 1]  # culprit
        overlap = size.min(-1).values * 50
        return overlap / (area + 1)
    return run, (torch.randn(12, 4),)
