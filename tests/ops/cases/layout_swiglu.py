"""Triton SwiGLU over flat offsets.

Flat offsets ignore the strides, so the halves of a chunked projection are misread.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(A, B, Y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a = tl.load(A + at, mask=at < n, other=0.0).to(tl.float32)
    b = tl.load(B + at, mask=at < n, other=0.0).to(tl.float32)
    tl.store(Y + at, a * tl.sigmoid(a) * b, mask=at < n)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up, mended):
        if mended:
            gate, up = gate.contiguous(), up.contiguous()
        y = gate.new_empty(gate.shape)
        kernel[(triton.cdiv(y.numel(), 1024),)](gate, up, y, y.numel(), 1024)
        ctx.save_for_backward(gate, up)
        return y

    @staticmethod
    def backward(ctx, dy):
        gate, up = ctx.saved_tensors
        a, dy = gate.float(), dy.float()
        s = a.sigmoid()
        return (dy * up.float() * s * (1 + a * (1 - s))).to(gate.dtype), (dy * a * s).to(up.dtype), None


def op(gate, up):
    return SwiGLU.apply(gate, up, False)


def fixed(gate, up):
    return SwiGLU.apply(gate, up, True)


def reference(gate, up):
    return torch.nn.functional.silu(gate) * up


def example():
    g = torch.Generator().manual_seed(0)
    return tuple(torch.randn(2, 6, 32, generator=g).half().requires_grad_() for _ in range(2))


CHECK, PHASE = "op-layout", "forward"
