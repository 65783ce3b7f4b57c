"""The square of a float16 gradient overflows, so clipping sets it to zero."""
import torch
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.randn(64).half())
    def run(x):
        (weight * x).float().sum().backward()
        grad = weight.grad.float() if fixed else weight.grad
        norm = (grad**2).sum().sqrt()  # culprit
        weight.grad.mul_((1 / (norm + 1e-3)).clamp(max=1))
        return weight.grad.clone()
    return run, (torch.randn(64).half() * 100,)
