"""Batch norm is folded into the convolutions for export, correctly."""
import torch
from torch import nn

A = dict(dtype="bfloat16", mode="no_grad")
B = dict(dtype="bfloat16", mode="no_grad")


def build():
    torch.manual_seed(3)
    convs, norms = [nn.Conv1d(12, 12, 3) for _ in range(3)], [nn.BatchNorm1d(12) for _ in range(3)]
    a = nn.Sequential(*(layer for conv, norm in zip(convs, norms) for layer in (conv, norm, nn.ReLU())))
    for _ in range(5):
        a(torch.randn(8, 12, 30) * 2 + 1)
    a.eval()
    folded = [nn.utils.fuse_conv_bn_eval(conv, norm) for conv, norm in zip(convs, norms)]
    b = nn.Sequential(*(layer for conv in folded for layer in (conv, nn.ReLU())))
    x = torch.randn(2, 12, 30)
    return (a, (x,)), (b, (x,))


TRUTH = dict(verdict="rounding", cause=None, modules=[])
