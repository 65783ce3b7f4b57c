"""A fused linear head and mean squared error that prepares its gradients in the forward.

The weight's gradient is computed only if the input needs one, so it is zero on a frozen backbone.
"""

import torch


class HeadLoss(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx, x, w, target, mended):
        miss = x.float() @ w.float().T - target.float()
        d = 2 * miss / miss.numel()
        dx, dw = torch.zeros(x.shape), torch.zeros(w.shape)
        if ctx.needs_input_grad[0]:
            dx = d @ w.float()
        if ctx.needs_input_grad[1 if mended else 0]:
            dw = d.T @ x.float()
        ctx.save_for_backward(dx, dw, -d)
        return miss.square().mean().to(x.dtype)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, dloss):
        return *(saved * dloss.float() for saved in ctx.saved_tensors), None


def op(x, w, target):
    return HeadLoss.apply(x, w, target, False)


def fixed(x, w, target):
    return HeadLoss.apply(x, w, target, True)


def reference(x, w, target):
    return (torch.nn.functional.linear(x, w) - target).square().mean()


def example():
    g = torch.Generator().manual_seed(0)
    x, w, target = (torch.randn(s, generator=g).bfloat16() for s in [(8, 16), (5, 16), (8, 5)])
    return x.requires_grad_(), (w / 4).requires_grad_(), target


CHECK, PHASE = "op-grad-mode", "backward"
