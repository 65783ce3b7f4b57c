"""Two loops clip their gradients, and one learns faster."""

import torch
import torch.nn.functional as F
from torch import nn

A = B = dict(dtype="bfloat16", mode="train")


def trainer(together):
    torch.manual_seed(12)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)

    def step(x, y):
        loss = F.mse_loss(model(x), y)
        loss.backward()
        for group in [list(model.parameters())] if together else model.parameters():
            nn.utils.clip_grad_norm_(group, 0.1)  # culprit
        optimizer.step()
        return loss.detach()

    return step, (torch.randn(8, 16), torch.randn(8, 4) * 5)


def build():
    return trainer(True), trainer(False)


TRUTH = dict(verdict="differs", cause="logic", modules=[], why="One side clips each tensor by its own norm.")
