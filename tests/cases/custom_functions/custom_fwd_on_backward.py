"""The forward decorator was put on both methods of a custom Function. Torch accepts that, and backward later raises a
dtype error.

backward carries custom_fwd, which does not restore the forward's autocast state. Fix: use custom_bwd on backward.
"""
import torch
from torch.amp import custom_bwd, custom_fwd

CHECK = "function-wrong-decorator"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train")

class Outer(torch.autograd.Function):
    @staticmethod
    @custom_fwd(device_type="cpu")
    def forward(ctx, rows):
        ctx.save_for_backward(rows)
        return rows @ rows.T

    @staticmethod
    @custom_fwd(device_type="cpu")  # culprit
    def backward(ctx, g):
        (rows,) = ctx.saved_tensors
        return (g + g.T) @ rows  # culprit

class OuterFixed(torch.autograd.Function):
    @staticmethod
    @custom_fwd(device_type="cpu")
    def forward(ctx, rows):
        ctx.save_for_backward(rows)
        return rows @ rows.T

    @staticmethod
    @custom_bwd(device_type="cpu")
    def backward(ctx, g):
        (rows,) = ctx.saved_tensors
        return (g + g.T) @ rows

def build(fixed=False):
    torch.manual_seed(0)
    op = OuterFixed if fixed else Outer
    def run(rows):
        return op.apply(rows)
    return run, (torch.rand(5, 8, requires_grad=True),)
