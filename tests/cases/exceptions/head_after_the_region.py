"""A float32 head is given bfloat16 features after the region has ended."""
import torch
from torch import nn

CHECK = "half-outside-autocast"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    body, head = nn.Conv2d(2, 4, 3), nn.Conv2d(4, 1, 1)
    def run(x):
        with torch.autocast("cpu"):
            features = body(x).relu()
        return head(features.float() if fixed else features)  # culprit
    return run, (torch.randn(1, 2, 6, 6),)
