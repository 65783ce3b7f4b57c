"""The decorators are on a Function whose forward takes no `ctx`."""
import torch
from torch.amp import custom_bwd, custom_fwd

CHECK = "function-wrong-decorator"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train")

def maybe(decorator, on):
    return decorator if on else lambda method: method

def build(fixed=False):
    torch.manual_seed(0)
    class Split(torch.autograd.Function):
        @staticmethod
        @maybe(custom_fwd(device_type="cpu"), not fixed)  # culprit
        def forward(x):
            return x * 3

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        @maybe(custom_bwd(device_type="cpu"), not fixed)  # culprit
        def backward(ctx, g):
            return g * 3
    return Split.apply, (torch.randn(3, requires_grad=True),)
