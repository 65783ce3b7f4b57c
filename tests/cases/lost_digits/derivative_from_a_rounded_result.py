"""A custom backward takes `1 - y**2` of a `tanh` that was rounded to bfloat16."""
import torch
from torch import nn
from torch.amp import custom_bwd, custom_fwd

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    class Squash(torch.autograd.Function):
        @staticmethod
        @custom_fwd(device_type="cpu", cast_inputs=torch.float32 if fixed else None)  # culprit
        def forward(ctx, x):
            y = x.tanh()  # culprit
            ctx.save_for_backward(y)
            return y

        @staticmethod
        @custom_bwd(device_type="cpu")
        def backward(ctx, g):
            return g * (1 - ctx.saved_tensors[0] ** 2)  # culprit
    fc = nn.Linear(4, 16)
    fc.bias.data += 4
    return lambda x: Squash.apply(fc(x)), (torch.randn(8, 4) * 0.3,)
