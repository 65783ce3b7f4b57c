"""Missing labels are NaN, and the loss leaves them out."""
import math
import torch
import torch.nn.functional as F
from torch import nn

SETTINGS = dict(dtype="float16", mode="train")

def build():
    torch.manual_seed(0)
    fc, y = nn.Linear(4, 3), torch.randn(6, 3)
    y[::2, 1] = math.nan
    def run(x, y):
        known = ~y.isnan()
        return F.mse_loss(fc(x)[known], y[known]) + (fc(x).detach() - y).abs().nanmean()
    return run, (torch.randn(6, 4), y)
