"""A custom Function decorated for CUDA is used under CPU autocast, with backward inside the region. The decorators do
nothing, and nothing says so. With compiled autograd this once crashed dynamo.

The decorators name cuda but autocast is on for cpu; backward only works because it is called inside the region. Fix:
give both decorators the tensors' device type, then move backward out of the region.
"""
import torch

CHECK = "function-wrong-device"
SETTINGS = dict(dtype="bfloat16", mode="train", backward_in_autocast=True)
FIXED_SETTINGS = dict(backward_in_autocast=False)

class Square(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")  # culprit
    def forward(ctx, m):
        ctx.save_for_backward(m)
        return m @ m

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")  # culprit
    def backward(ctx, g):
        (m,) = ctx.saved_tensors
        return g @ m.T + m.T @ g

class SquareFixed(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, m):
        ctx.save_for_backward(m)
        return m @ m

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, g):
        (m,) = ctx.saved_tensors
        return g @ m.T + m.T @ g

def build(fixed=False):
    torch.manual_seed(0)
    op = SquareFixed if fixed else Square
    def run(m):
        m = m * m
        return m @ op.apply(m)
    return run, (torch.randn(8, 8, requires_grad=True),)
