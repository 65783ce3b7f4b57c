"""An undecorated backward calls a helper, where a half gradient meets a float32 weight."""
import torch
import torch.nn.functional as F

CHECK = "function-backward-autocast"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    def input_gradient(g, w):
        return F.linear(g, w.T)  # culprit
    class Quantised(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(w.sign())
            return F.linear(x, w.sign())

        @staticmethod
        def backward(ctx, g):  # culprit
            (w,) = ctx.saved_tensors
            return input_gradient(g.to(w.dtype) if fixed else g, w), None  # culprit
    return Quantised.apply, (torch.randn(3, 4, requires_grad=True), torch.randn(5, 4))
