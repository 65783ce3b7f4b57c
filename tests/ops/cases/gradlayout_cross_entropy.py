"""Per-token cross entropy with a Triton backward.

The incoming gradient is read with stride 1, but sum() hands over one number with stride 0.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, LSE, TARGET, DLOSS, DX, step, n, BLOCK: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(X + row * n + col, mask=col < n, other=0.0).to(tl.float32)
    p = tl.exp(x - tl.load(LSE + row)) - tl.where(col == tl.load(TARGET + row), 1.0, 0.0)
    tl.store(DX + row * n + col, p * tl.load(DLOSS + row * step).to(tl.float32), mask=col < n)


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target, mended):
        logits, target = logits.contiguous(), target.contiguous()
        lse = logits.float().logsumexp(-1)
        ctx.save_for_backward(logits, lse, target)
        ctx.mended = mended
        return (lse - logits.gather(1, target[:, None])[:, 0].float()).to(logits.dtype)

    @staticmethod
    def backward(ctx, dloss):
        logits, lse, target = ctx.saved_tensors
        (rows, n), dx = logits.shape, torch.empty_like(logits)
        kernel[(rows,)](
            logits, lse, target, dloss, dx, dloss.stride(0) if ctx.mended else 1, n, triton.next_power_of_2(n)
        )
        return dx, None, None


def op(logits, target):
    return CrossEntropy.apply(logits, target, False)


def fixed(logits, target):
    return CrossEntropy.apply(logits, target, True)


def reference(logits, target):
    return torch.nn.functional.cross_entropy(logits, target, reduction="none")


def example():
    g = torch.Generator().manual_seed(0)
    return torch.randn(6, 40, generator=g).half().requires_grad_(), torch.randint(40, (6,), generator=g)


CHECK, PHASE = "op-gradient-layout", "backward"
