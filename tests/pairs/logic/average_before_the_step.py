"""Two trainers give the same loss and weights, and their averaged models drift apart."""

import torch
import torch.nn.functional as F
from torch import nn

A = B = dict(dtype="bfloat16", mode="no_grad")


class Trainer(nn.Module):
    def __init__(self, early):
        super().__init__()
        self.net, self.early = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)), early
        self.register_buffer("average", self.net[2].weight.detach().clone())
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.1, momentum=0.9)

    def forward(self, x, y):
        with torch.enable_grad():
            loss = F.cross_entropy(self.net(x), y)
        loss.backward()
        if self.early:
            self.average.lerp_(self.net[2].weight, 0.01)  # culprit
        self.optimizer.step()
        if not self.early:
            self.average.lerp_(self.net[2].weight, 0.01)  # culprit
        return loss.detach()


def build():
    sides = []
    for early in (False, True):
        torch.manual_seed(1)
        sides.append((Trainer(early), (torch.randn(32, 16), torch.randint(4, (32,)))))
    return sides


TRUTH = dict(verdict="differs", cause="logic", modules=[], why="One side averages the weights from before the update.")
