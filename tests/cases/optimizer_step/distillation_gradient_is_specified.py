"""A custom backward ignores its incoming gradient, and with it the loss scale.

After the report ashawkey/stable-dreamfusion#158.
"""
import torch
from torch import nn

CHECK = "gradient-ignores-scale"
SETTINGS = dict(dtype="float16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    class Specify(torch.autograd.Function):
        @staticmethod
        def forward(ctx, latents, wanted):
            ctx.wanted = wanted
            return torch.zeros(1)
        @staticmethod
        def backward(ctx, scale):
            gradient = ctx.wanted / len(ctx.wanted)  # culprit
            return (gradient * scale if fixed else gradient), None  # culprit
    nerf, scaler = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 4)), torch.amp.GradScaler("cpu", init_scale=256.0)
    optimizer = torch.optim.Adam(nerf.parameters())
    def run(points, wanted):
        with torch.autocast("cpu", torch.float16):
            latents = nerf(points).float()
        loss = Specify.apply(latents, wanted).sum() + 0.01 * latents.abs().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()
    return run, (torch.randn(32, 3), torch.randn(32, 4))
