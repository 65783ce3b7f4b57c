"""A physics-informed net for a boundary layer has a finite prediction and first derivative under fp16, and an infinite
residual.

The second derivative passes 65504 in the backward of the first layer. Fix: scale the derivative's seed down, and
unscale in fp32.
"""
import torch
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="train")

def derivative(u, x):
    return torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)[0]  # culprit

def scaled_derivative(u, x, scale):
    return torch.autograd.grad(u, x, torch.full_like(u, scale), create_graph=True)[0] / scale

class Flow(nn.Module):
    def __init__(self, d=24):
        super().__init__()
        self.first, self.second, self.third, self.out = nn.Linear(2, d), nn.Linear(d, d), nn.Linear(d, d), nn.Linear(d, 1)
        with torch.no_grad():
            self.first.weight[:, 1] *= 4000
            self.out.weight *= 4

    def field(self, xy):
        h = torch.tanh(self.first(xy))  # culprit
        h = h + torch.tanh(self.second(h))
        return self.out(h + torch.tanh(self.third(h)))

    def curvature(self, u, xy):
        slope = derivative(u, xy)
        return slope, derivative(slope[:, 1], xy)[:, 1]  # culprit

    def forward(self, xy, wall):
        xy = xy.clone().requires_grad_()
        u = self.field(xy)
        slope, u_yy = self.curvature(u, xy)
        residual = u[:, 0] * slope[:, 0] - 1e-6 * u_yy
        return residual.square().mean() + self.field(wall).float().square().mean()

class FlowFixed(Flow):
    def curvature(self, u, xy):
        slope = derivative(u, xy)
        return slope, scaled_derivative(slope[:, 1], xy, 2.0 ** -10)[:, 1]

def build(fixed=False):
    torch.manual_seed(0)
    cls = FlowFixed if fixed else Flow
    return cls(), (torch.rand(64, 2) * torch.tensor([1, 1e-3]), torch.rand(16, 2) * torch.tensor([1.0, 0]))
