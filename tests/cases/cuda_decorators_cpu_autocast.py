"""A custom Function decorated for CUDA is used under CPU autocast, with backward inside the region.
The decorators do nothing, and nothing says so. With compiled autograd this once crashed dynamo."""

import torch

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


def _make(op):
    torch.manual_seed(0)

    def run(m):
        m = m * m
        return m @ op.apply(m)

    return run, (torch.randn(8, 8, requires_grad=True),)


def build():
    return _make(Square)


def build_fixed():
    return _make(SquareFixed)


TRUTH = dict(
    kind="custom-function-wrong-decorator",
    symptom="silent",
    phase="backward",
    cause="The decorators name cuda but autocast is on for cpu; backward only works because it is called inside the region.",
    fix="Give both decorators the tensors' device type, then move backward out of the region.",
)
