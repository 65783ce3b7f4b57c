"""A loop over experts is replaced with one batched product."""
import torch
import torch.nn.functional as F
from torch import nn

A = dict(dtype="bfloat16", mode="no_grad")
B = dict(dtype="bfloat16", mode="no_grad")


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(32, 4), nn.Parameter(torch.randn(4, 32, 32) / 6)

    def forward(self, x, is_batched):
        weights, chosen = self.router(x).float().softmax(-1).topk(2)
        if is_batched:
            gates = torch.zeros(len(x), 4).scatter(1, chosen, weights)
            return torch.einsum("te,ted->td", gates, F.gelu(torch.einsum("tc,ecd->ted", x, self.experts)))
        total = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            tokens, slots = (chosen == number).nonzero(as_tuple=True)
            total.index_add_(0, tokens, F.gelu(x[tokens] @ expert) * weights[tokens, slots, None])
        return total


def build():
    torch.manual_seed(15)
    model, x = Mixture(), torch.randn(24, 32)
    return (model, (x, False)), (model, (x, True))


TRUTH = dict(verdict="rounding", cause=None, modules=[])
