"""Each step opens its own region, and so casts the weights again."""
import torch
from torch import nn

CHECK = "repeated-cast"
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    cell = nn.Linear(64, 64)
    def run(h):
        with torch.autocast("cpu") if fixed else torch.no_grad():
            for _ in range(8):
                with torch.autocast("cpu"):  # culprit
                    h = cell(h).tanh()  # culprit
        return h
    return run, (torch.randn(1, 64),)
