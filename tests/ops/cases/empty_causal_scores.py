"""Causal scores tril(q k^T), made in bands of 16 rows that stop at the diagonal.

The blocks above the diagonal are never written, and the buffer comes from new_empty.
"""

import torch


class Scores(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, q, k, mended):
        out = (q.new_zeros if mended else q.new_empty)(len(q), len(k))
        for start in range(0, len(q), 16):
            end = start + 16
            out[start:end, :end] = (q[start:end] @ k[:end].T).tril(start)
        ctx.save_for_backward(q, k)
        return out

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, dy):
        (q, k), d = ctx.saved_tensors, dy.tril()
        return d @ k, d.T @ q, None


def op(q, k):
    return Scores.apply(q, k, False)


def fixed(q, k):
    return Scores.apply(q, k, True)


def reference(q, k):
    return (q @ k.T).tril()


def example(steps=16):
    g = torch.Generator().manual_seed(0)
    return tuple(torch.randn(steps, 8, generator=g).requires_grad_() for _ in range(2))


CHECK, PHASE = "op-unwritten", "forward"
