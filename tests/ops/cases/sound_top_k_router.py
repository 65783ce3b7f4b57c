"""A top-k router that gives weights and expert indices, and breaks ties towards the higher index."""

import torch


class Router(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, k):
        if k > logits.shape[1]:
            raise ValueError("k exceeds the number of experts")
        experts = logits.argsort(dim=1, stable=True).flip(1)[:, :k].contiguous()
        weights = logits.float().gather(1, experts).softmax(1)
        ctx.save_for_backward(weights, experts)
        ctx.shape = logits.shape
        ctx.mark_non_differentiable(experts)
        return weights.to(logits.dtype, copy=True), experts

    @staticmethod
    def backward(ctx, dy, _):
        (p, experts), d = ctx.saved_tensors, dy.float()
        return torch.zeros(ctx.shape).scatter(1, experts, p * (d - (p * d).sum(1, True))).to(dy.dtype), None


def op(logits, k):
    return Router.apply(logits, k)


def reference(logits, k):
    values, experts = logits.topk(k, dim=1)
    return values.softmax(1), experts


def example():
    g = torch.Generator().manual_seed(0)
    return torch.randn(6, 16, generator=g).bfloat16().requires_grad_(), 2


CHECK = None
