"""A Function squares its float16 input, in forward and again in backward."""
import torch
from torch import nn
from torch.amp import custom_bwd, custom_fwd

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    class Log(torch.autograd.Function):
        @staticmethod
        @custom_fwd(device_type="cpu", cast_inputs=torch.float32 if fixed else None)
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (1 + x * x).log()  # culprit

        @staticmethod
        @custom_bwd(device_type="cpu")
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            return g * 2 * x / (1 + x * x)
    fc = nn.Linear(4, 4)
    return lambda x: Log.apply(fc(x)), (torch.randn(3, 4) * 900,)
