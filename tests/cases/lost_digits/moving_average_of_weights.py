"""A bfloat16 moving average never moves at a rate of 0.001."""
import torch
from torch import nn

CHECK = "update-rounds-away"
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("shadow", torch.randn(64).to(torch.float32 if fixed else torch.bfloat16))
        def forward(self, weight):
            self.shadow.mul_(0.999).add_(weight, alpha=0.001)  # culprit
    return Average(), (torch.randn(64),)
