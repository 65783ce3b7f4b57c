"""`cast_inputs` does not reach a tensor inside a dataclass."""
import dataclasses
import torch
from torch import nn
from torch.amp import custom_bwd, custom_fwd

CHECK = "function-cast-inputs-idle"
RAISES = True
SETTINGS = dict(dtype="float16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    @dataclasses.dataclass
    class Box:
        value: torch.Tensor
    class Weighted(torch.autograd.Function):
        @staticmethod
        @custom_fwd(device_type="cpu", cast_inputs=torch.float32)  # culprit
        def forward(ctx, x, box):
            return x @ box.value  # culprit

        @staticmethod
        @custom_bwd(device_type="cpu")
        def backward(ctx, g):
            return g, None
    fc = nn.Linear(4, 4)
    def run(x):
        h = fc(x)
        return Weighted.apply(h, Box(h.detach().float() if fixed else h.detach()))  # culprit
    return run, (torch.randn(4, 4),)
