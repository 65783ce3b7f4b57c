"""A Function asserts float32, and has no `cast_inputs`."""
import torch
from torch import nn
from torch.amp import custom_bwd, custom_fwd

CHECK = "function-needs-cast-inputs"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    class Kernel(torch.autograd.Function):
        @staticmethod
        @custom_fwd(device_type="cpu", cast_inputs=torch.float32 if fixed else None)  # culprit
        def forward(ctx, x):
            assert x.dtype == torch.float32, "the kernel is built for float32"  # culprit
            return x.relu()

        @staticmethod
        @custom_bwd(device_type="cpu")
        def backward(ctx, g):
            return g
    fc = nn.Linear(4, 4)
    return lambda x: Kernel.apply(fc(x)), (torch.randn(3, 4),)
