"""Once compiled, the backward of a float32 Function runs under autocast."""
import torch
from torch.amp import custom_fwd

CHECK = "compile-backward-autocast"
SETTINGS = dict(dtype="bfloat16", mode="train")
FIXED_SETTINGS = dict(autocast=False)
BACKEND = "aot_eager"

def build(fixed=False):
    torch.manual_seed(0)
    class Solve(torch.autograd.Function):
        @staticmethod
        @custom_fwd(device_type="cpu", cast_inputs=torch.float32)  # culprit
        def forward(ctx, x, w):
            ctx.save_for_backward(w)
            return x @ w

        @staticmethod
        def backward(ctx, g):  # culprit
            return g @ ctx.saved_tensors[0].T, None  # culprit
    return lambda x, w: Solve.apply(x, w), (torch.randn(3, 4, requires_grad=True), torch.randn(4, 4))
