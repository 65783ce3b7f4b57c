"""Two correctly decorated custom Functions. One runs its backward under autocast by design, the other asks for fp32."""
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train")

class Product(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return g @ w.T, x.T @ g

class Exp(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(8, 4) / 4)

    def forward(self, x):
        return Exp.apply(Product.apply(x, self.w)).mean()

def build():
    torch.manual_seed(0)
    return Net(), (torch.randn(6, 8),)
