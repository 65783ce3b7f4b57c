"""A rightly decorated backward adds a half product into a float32 buffer."""
import torch
from torch.amp import custom_bwd, custom_fwd

CHECK = "dtype-mismatch"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    class Gather(torch.autograd.Function):
        @staticmethod
        @custom_fwd(device_type="cpu")
        def forward(ctx, x, w, rows):
            ctx.save_for_backward(x, w, rows)
            return x[rows] @ w

        @staticmethod
        @custom_bwd(device_type="cpu")
        def backward(ctx, g):
            x, w, rows = ctx.saved_tensors
            part = g @ w.T
            return torch.zeros_like(x).index_add_(0, rows, part.float() if fixed else part), None, None  # culprit
    return Gather.apply, (torch.randn(3, 4, requires_grad=True), torch.randn(4, 4), torch.tensor([0, 0, 2]))
