"""A vision model is served with float16 weights and no autocast. On a CPU, autocast gives the same bits."""
import torch
from torch import nn

A = dict(dtype="float16", mode="no_grad")
B = dict(dtype="float16", mode="no_grad", autocast=False)


def network():
    layers = [nn.Conv2d(3, 16, 3, 2), nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 32, 3), nn.SiLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 24)).eval()


def build():
    torch.manual_seed(2)
    a, b, images = network(), network(), torch.rand(4, 3, 20, 20)
    b.load_state_dict(a.state_dict())
    return (a, (images,)), (b.half(), (images.half(),))


TRUTH = dict(verdict="identical", cause=None, modules=[])
