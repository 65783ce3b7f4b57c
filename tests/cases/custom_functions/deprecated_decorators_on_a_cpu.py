"""The decorators of `torch.cuda.amp` do nothing under CPU autocast."""
import torch

CHECK = "function-wrong-device"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train")
FIXED_SETTINGS = dict(rules="cuda")

def build(fixed=False):
    torch.manual_seed(0)
    class Mix(torch.autograd.Function):
        @staticmethod
        @torch.cuda.amp.custom_fwd  # culprit
        def forward(ctx, x, w):
            ctx.save_for_backward(w)
            return torch.einsum("bi,io->bo", x, w)

        @staticmethod
        @torch.cuda.amp.custom_bwd  # culprit
        def backward(ctx, g):
            return torch.einsum("bo,io->bi", g, *ctx.saved_tensors), None
    return Mix.apply, (torch.randn(3, 4, requires_grad=True), torch.randn(4, 5))
