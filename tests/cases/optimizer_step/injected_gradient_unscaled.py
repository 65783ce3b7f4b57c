"""With a GradScaler the guidance term stops having any effect; only the regulariser trains.

The Function ignores its incoming gradient, so its term is never scaled and is then divided by the scale. Fix:
multiply by the incoming gradient.
"""
import torch
from torch import nn

CHECK = "gradient-ignores-scale"
SETTINGS = dict(dtype="float16", mode="train", autocast=False)
LOW, SCALE = torch.float16, 1024.0

class Inject(torch.autograd.Function):  # culprit
    @staticmethod
    def forward(ctx, latent, direction):
        ctx.save_for_backward(direction)
        return latent.new_ones(())

    @staticmethod
    def backward(ctx, upstream):  # culprit
        return ctx.saved_tensors[0].clone(), None  # culprit

class InjectFixed(Inject):
    @staticmethod
    def backward(ctx, upstream):
        return ctx.saved_tensors[0] * upstream, None

class Trainer(nn.Module):
    def __init__(self, inject):
        super().__init__()
        self.render, self.inject = nn.Linear(8, 8), inject
        self.opt = torch.optim.SGD(self.parameters(), lr=0.1)
        self.scaler = torch.amp.GradScaler(self.render.weight.device.type, init_scale=SCALE)

    def forward(self, rays, direction):
        with torch.autocast(rays.device.type, dtype=LOW):
            latent = self.render(rays).float()
        loss = self.inject.apply(latent, direction) + 0.1 * latent.square().mean()  # culprit
        self.scaler.scale(loss).backward()
        self.scaler.step(self.opt)
        self.scaler.update()
        self.opt.zero_grad()
        return loss.detach()

def build(fixed=False):
    torch.manual_seed(0)
    inject = InjectFixed if fixed else Inject
    return Trainer(inject), (torch.randn(16, 8), torch.randn(16, 8) * 0.05)
