"""A reloaded model gives the same logits, and learns differently."""
import copy

import torch
import torch.nn.functional as F
from torch import nn

A = B = dict(dtype="bfloat16", mode="train")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(40, 16), nn.Linear(16, 16), nn.Linear(16, 40, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return F.cross_entropy(self.head(self.mix(self.embed(ids)).tanh()), ids.roll(1))


def build():
    torch.manual_seed(11)
    a, ids = Net(), torch.randint(40, (24,))
    b = copy.deepcopy(a)
    b.head.weight = nn.Parameter(b.embed.weight.detach().clone())
    return (a, (ids,)), (b, (ids,))


TRUTH = dict(verdict="differs", cause="logic", also=("weights",), modules=["head", "embed"], why="The head is no longer tied.")
