"""A Function has `custom_fwd` and no `custom_bwd`, and its backward convolves."""
import torch
import torch.nn.functional as F
from torch.amp import custom_bwd, custom_fwd

CHECK = "function-backward-autocast"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train")

def maybe(decorator, on):
    return decorator if on else lambda method: method

def build(fixed=False):
    torch.manual_seed(0)
    class Conv(torch.autograd.Function):
        @staticmethod
        @custom_fwd(device_type="cpu")
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return F.conv1d(x, w)

        @staticmethod
        @maybe(custom_bwd(device_type="cpu"), fixed)
        def backward(ctx, g):  # culprit
            x, w = ctx.saved_tensors
            return F.conv_transpose1d(g, w), None  # culprit
    return Conv.apply, (torch.randn(2, 3, 9, requires_grad=True), torch.randn(4, 3, 3))
