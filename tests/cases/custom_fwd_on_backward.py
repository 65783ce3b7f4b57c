"""The forward decorator was put on both methods of a custom Function.
Torch accepts that, and backward later raises a dtype error."""

import torch
from torch.amp import custom_bwd, custom_fwd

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


def _make(op):
    torch.manual_seed(0)

    def run(rows):
        return op.apply(rows)

    return run, (torch.rand(5, 8, requires_grad=True),)


def build():
    return _make(Outer)


def build_fixed():
    return _make(OuterFixed)


TRUTH = dict(
    kind="custom-function-wrong-decorator",
    symptom="exception",
    phase="backward",
    cause="backward carries custom_fwd, which does not restore the forward's autocast state.",
    fix="Use custom_bwd on backward.",
)
