"""The same step on float32 and on bfloat16 weights, of which the second hardly learns."""

import torch
import torch.nn.functional as F
from torch import nn

A = dict(dtype="bfloat16", mode="train")
B = dict(dtype="bfloat16", mode="train", autocast=False)


def trainer(dtype):
    torch.manual_seed(13)
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step(x, y):
        loss = F.cross_entropy(model(x).float(), y)
        loss.backward()
        optimizer.step()  # culprit
        return loss.detach()

    return step, (torch.randn(32, 32).to(dtype), torch.randint(8, (32,)))


def build():
    return trainer(torch.float32), trainer(torch.bfloat16)


TRUTH = dict(verdict="differs", cause="precision", modules=[], why="The updates are below half a step of bfloat16.")
