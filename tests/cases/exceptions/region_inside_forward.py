"""A Function opens a region in its forward and none in its backward."""
import torch

CHECK = "dtype-mismatch"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(w)
            with torch.autocast("cpu"):
                return x @ w

        @staticmethod
        def backward(ctx, g):  # culprit
            with torch.autocast("cpu", enabled=fixed):
                return g @ ctx.saved_tensors[0].T, None  # culprit
    return Product.apply, (torch.randn(3, 4, requires_grad=True), torch.randn(4, 4))
