"""Two runs take the same first step, and part later."""

import torch
import torch.nn.functional as F
from torch import nn

A = dict(dtype="bfloat16", mode="train")
B = dict(dtype="bfloat16", mode="train")


def trainer(optimizer_of):
    torch.manual_seed(2)
    model = nn.Sequential(nn.Linear(16, 32), nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True), nn.Linear(32, 4))
    optimizer, x, y = optimizer_of(model.parameters()), torch.randn(8, 6, 16), torch.randint(4, (8,))

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x).mean(1), y)
        loss.backward()
        optimizer.step()  # culprit
        return loss.detach()

    return step, (x, y)


def build():
    return trainer(lambda p: torch.optim.Adam(p, 1e-3)), trainer(lambda p: torch.optim.Adam(p, 1e-3, betas=(0.9, 0.95)))


TRUTH = dict(verdict="differs", cause="logic", modules=[], why="Another beta, which bias correction hides from the first update.")
