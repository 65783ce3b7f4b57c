"""A bfloat16 grid cannot tell 1,500 pixels apart."""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    conv = nn.Conv2d(1, 1, 1, bias=False)
    def run(image):
        h = conv(image)
        xs = torch.linspace(-1, 1, 1500, dtype=torch.float32 if fixed else h.dtype)  # culprit
        grid = torch.stack([xs, torch.zeros_like(xs)], -1)[None, None]
        return F.grid_sample(h, grid, align_corners=True)  # culprit
    return run, (torch.randn(1, 1, 2, 1500),)
