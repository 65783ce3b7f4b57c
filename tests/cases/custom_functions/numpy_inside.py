"""A Function calls `.numpy()` on its bfloat16 input."""
import torch
from torch import nn
from torch.amp import custom_fwd

CHECK = "function-needs-cast-inputs"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train")

def maybe(decorator, on):
    return decorator if on else lambda method: method

def build(fixed=False):
    torch.manual_seed(0)
    class Sort(torch.autograd.Function):
        @staticmethod
        @maybe(custom_fwd(device_type="cpu", cast_inputs=torch.float32), fixed)
        def forward(ctx, x):
            return torch.from_numpy(x.detach().numpy().clip(-1, 1))  # culprit

        @staticmethod
        def backward(ctx, g):
            return g
    fc = nn.Linear(4, 4)
    return lambda x: Sort.apply(fc(x)), (torch.randn(3, 4),)
