"""A backward recomputes in float16 what forward computed in bfloat16."""
import torch

CHECK = "recompute-differs"
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    class Replay(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return (x @ w).tanh()

        @staticmethod
        def backward(ctx, g):  # culprit
            x, w = (t.detach().requires_grad_() for t in ctx.saved_tensors)
            with torch.enable_grad(), torch.autocast("cpu", torch.bfloat16 if fixed else torch.float16):  # culprit
                y = (x @ w).tanh()  # culprit
            return torch.autograd.grad(y, (x, w), g)
    return Replay.apply, (torch.randn(3, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True))
