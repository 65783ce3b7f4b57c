"""`custom_fwd` names XPU under CUDA's autocast, so `cast_inputs` does nothing."""
import torch
from torch import nn
from torch.amp import custom_fwd

CHECK = "function-wrong-device"
SETTINGS = dict(dtype="float16", mode="train", rules="cuda")

def build(fixed=False):
    torch.manual_seed(0)
    class Exp(torch.autograd.Function):
        @staticmethod
        @custom_fwd(device_type="cuda" if fixed else "xpu", cast_inputs=torch.float32)  # culprit
        def forward(ctx, x):
            return x * x

        @staticmethod
        def backward(ctx, g):
            return g
    fc = nn.Linear(4, 4)
    return lambda x: Exp.apply(fc(x)), (torch.randn(3, 4) * 900,)
