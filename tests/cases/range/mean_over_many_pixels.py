"""A mean over 80,000 small errors has no float16 gradient without a loss scale."""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "gradient-underflow"
SETTINGS = dict(dtype="float16", mode="train")
FIXED_SETTINGS = dict(loss_scale=65536.0)

def build(fixed=False):
    torch.manual_seed(0)
    conv = nn.Conv1d(1, 4, 1)
    def run(x):
        y = conv(x)  # culprit
        return F.mse_loss(y, y.detach().float() + 0.002 * x)  # culprit
    return run, (torch.randn(1, 1, 20000),)
