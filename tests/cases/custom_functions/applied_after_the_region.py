"""`cast_inputs` casts nothing after the region has ended, so `exp` overflows."""
import torch
from torch import nn
from torch.amp import custom_bwd, custom_fwd

CHECK = "function-cast-inputs-idle"
SETTINGS = dict(dtype="float16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    class TruncExp(torch.autograd.Function):
        @staticmethod
        @custom_fwd(device_type="cpu", cast_inputs=torch.float32)  # culprit
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.exp()  # culprit

        @staticmethod
        @custom_bwd(device_type="cpu")
        def backward(ctx, g):
            return g * ctx.saved_tensors[0].clamp(max=2).exp()
    fc = nn.Linear(4, 4)
    def run(x):
        with torch.autocast("cpu", torch.float16):
            h = fc(x) + 12
        return TruncExp.apply(h.float() if fixed else h)  # culprit
    return run, (torch.randn(3, 4),)
