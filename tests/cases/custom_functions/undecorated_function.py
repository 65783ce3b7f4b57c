"""A custom Function works in fp32, but under autocast its backward raises a dtype error. The addcmul promotes by
itself; the matrix products beside it fail.

forward ran under autocast and backward does not, so a half gradient meets fp32 saved tensors. Fix: decorate with
torch.amp.custom_fwd and torch.amp.custom_bwd.
"""
import torch

CHECK = "function-backward-autocast"
RAISES = True
SETTINGS = dict(dtype="float16", mode="train")

class Project(torch.autograd.Function):  # culprit
    @staticmethod
    def forward(ctx, x, w, gain):
        ctx.save_for_backward(x, w, gain)
        return (x * (1 + 2 * gain)) @ w

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, g):  # culprit
        x, w, gain = ctx.saved_tensors
        back = g @ w.T  # culprit
        return back.addcmul(back, gain, value=2), (x * (1 + 2 * gain)).T @ g, None

class ProjectFixed(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, w, gain):
        ctx.save_for_backward(x, w, gain)
        return (x * (1 + 2 * gain)) @ w

    @staticmethod
    @torch.autograd.function.once_differentiable
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, g):
        x, w, gain = ctx.saved_tensors
        back = g @ w.T
        return back.addcmul(back, gain, value=2), (x * (1 + 2 * gain)).T @ g, None

def build(fixed=False):
    torch.manual_seed(0)
    op = ProjectFixed if fixed else Project
    def run(x, w, gain):
        return op.apply(x, w, gain).relu()
    return run, (torch.randn(4, 8, requires_grad=True), torch.randn(8, 6, requires_grad=True), torch.rand(8))
