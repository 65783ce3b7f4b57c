"""A detector's boxes agree between two versions, and its small scores do not."""
import copy

import torch
from torch import nn

A = B = dict(dtype="float16", mode="no_grad")


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.box, self.score, self.in_half = nn.Linear(32, 4), nn.Linear(32, 8), False

    def forward(self, x):
        logits = self.score(x) - 6
        if self.in_half:
            chance = 1 - torch.sigmoid(-logits)  # culprit
        else:
            chance = torch.sigmoid(logits)
        return {"boxes": self.box(x) * 640, "scores": chance}


def build():
    torch.manual_seed(10)
    a, x = Head(), torch.randn(50, 32)
    b = copy.deepcopy(a)
    b.in_half = True
    return (a, (x,)), (b, (x,))


TRUTH = dict(verdict="differs", cause="precision", modules=[], why="One minus a number near one cancels in float16.")
