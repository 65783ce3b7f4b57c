"""Greedy tokens and their scores differ between float16 and bfloat16."""

import torch
from torch import nn

A = dict(dtype="float16", mode="no_grad")
B = dict(dtype="bfloat16", mode="no_grad")


def build():
    torch.manual_seed(16)
    model, x = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 200)), torch.randn(256, 32)

    def predict(x):
        scores = model(x).float()
        return scores.argmax(-1), scores.softmax(-1)

    return (predict, (x,)), (predict, (x,))


TRUTH = dict(verdict="rounding", cause=None, modules=[], why="A few close choices flip.")
