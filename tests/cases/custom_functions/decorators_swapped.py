"""`custom_bwd` is on forward, and `custom_fwd` on backward."""
import torch
from torch.amp import custom_bwd, custom_fwd

CHECK = "function-wrong-decorator"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    first, second = (custom_fwd, custom_bwd) if fixed else (custom_bwd, custom_fwd)
    class Negate(torch.autograd.Function):
        @staticmethod
        @first(device_type="cpu")  # culprit
        def forward(ctx, x):  # culprit
            return -x

        @staticmethod
        @second(device_type="cpu")  # culprit
        def backward(ctx, g):  # culprit
            return -g
    return Negate.apply, (torch.randn(3, requires_grad=True),)
