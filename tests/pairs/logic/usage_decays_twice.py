"""A quantiser gives the same codes for one batch and for its two halves, and later resets other codes."""

import torch
from torch import nn

A = B = dict(dtype="bfloat16", mode="no_grad")


class Quantiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.codes = nn.Linear(8, 16), nn.Parameter(torch.randn(12, 16))
        self.register_buffer("usage", torch.ones(12))

    def forward(self, x):
        chosen = torch.cdist(self.encode(x).float(), self.codes).argmin(-1)
        self.usage = self.usage * 0.9 + torch.bincount(chosen, minlength=12) * 0.1  # culprit
        return self.codes[chosen]


def build():
    torch.manual_seed(15)
    model, x = Quantiser(), torch.randn(32, 8)
    return (model, (x,)), (lambda x: torch.cat([model(half) for half in x.chunk(2)]), (x,))


TRUTH = dict(verdict="differs", cause="logic", modules=[], why="The running counts decay once for each call.")
