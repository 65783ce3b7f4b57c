"""A GRU that was written out by hand applies the reset gate before its product."""
import torch
import torch.nn.functional as F
from torch import nn

A = dict(dtype="bfloat16", mode="no_grad")
B = dict(dtype="bfloat16", mode="no_grad")


class Tagger(nn.Module):
    def __init__(self, by_hand):
        super().__init__()
        self.embed, self.cell, self.tags = nn.Embedding(40, 16), nn.GRUCell(16, 24), nn.Linear(24, 9)
        self.by_hand = by_hand

    def step(self, x, h):
        w, b = self.cell.weight_hh.chunk(3), self.cell.bias_hh.chunk(3)
        xr, xz, xn = F.linear(x, self.cell.weight_ih, self.cell.bias_ih).chunk(3, -1)
        r = torch.sigmoid(xr + F.linear(h, w[0], b[0]))
        z = torch.sigmoid(xz + F.linear(h, w[1], b[1]))
        n = torch.tanh(xn + F.linear(r * h, w[2], b[2]))  # culprit
        return (1 - z) * n + z * h

    def forward(self, words):
        h, states = torch.zeros(len(words), 24), []
        for x in self.embed(words).unbind(1):
            h = self.step(x, h) if self.by_hand else self.cell(x, h)
            states.append(h)
        return self.tags(torch.stack(states, 1))


def build():
    torch.manual_seed(4)
    a, b, words = Tagger(False), Tagger(True), torch.randint(40, (3, 6))
    b.load_state_dict(a.state_dict())
    return (a, (words,)), (b, (words,))


TRUTH = dict(verdict="differs", cause="logic", modules=["cell"])
