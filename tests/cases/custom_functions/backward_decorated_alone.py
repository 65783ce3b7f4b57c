"""A Function has `custom_bwd` and no `custom_fwd`."""
import torch
from torch import nn
from torch.amp import custom_bwd, custom_fwd

CHECK = "function-wrong-decorator"
RAISES = True
SETTINGS = dict(dtype="float16", mode="train")

def maybe(decorator, on):
    return decorator if on else lambda method: method

def build(fixed=False):
    torch.manual_seed(0)
    class Double(torch.autograd.Function):
        @staticmethod
        @maybe(custom_fwd(device_type="cpu"), fixed)
        def forward(ctx, x):  # culprit
            return x * 2

        @staticmethod
        @custom_bwd(device_type="cpu")  # culprit
        def backward(ctx, g):
            return g * 2
    fc = nn.Linear(4, 4)
    return lambda x: Double.apply(fc(x)), (torch.randn(3, 4),)
