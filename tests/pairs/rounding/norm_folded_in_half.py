"""A float16 network with its norms folded into the convolutions, for serving."""
import copy

import torch
from torch import nn

A = B = dict(dtype="float16", mode="no_grad", autocast=False)


def build():
    torch.manual_seed(5)
    a = nn.Sequential(*(nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(4)))
    for _ in range(5):
        a(torch.randn(4, 8, 6, 6))
    b = nn.Sequential(*(nn.Sequential(nn.utils.fuse_conv_bn_eval(conv, norm), act) for conv, norm, act in copy.deepcopy(a.eval())))
    x = torch.randn(2, 8, 6, 6).half()
    return (a.half(), (x,)), (b.half(), (x,))


TRUTH = dict(verdict="rounding", cause=None, modules=[], why="The folded weights are rounded once.")
