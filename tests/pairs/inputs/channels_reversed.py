"""The server decodes images as BGR, and the notebook as RGB."""
import torch
from torch import nn

A = dict(dtype="bfloat16", mode="no_grad")
B = dict(dtype="bfloat16", mode="no_grad")


def build():
    torch.manual_seed(7)
    model = nn.Sequential(nn.Conv2d(3, 8, 5), nn.Hardswish(), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(72, 10))
    image = torch.rand(2, 3, 16, 16)
    return (model, (image,)), (model, (image.flip(1),))


TRUTH = dict(verdict="differs", cause="inputs", modules=["0"])
