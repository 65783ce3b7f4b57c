"""A hook clamps a scaled gradient to an unscaled bound.

After the report victorchall/EveryDream2trainer#175.
"""
import torch
from torch import nn

CHECK = "gradient-ignores-scale"
SETTINGS = dict(dtype="float16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    net, scaler = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)), torch.amp.GradScaler("cpu", init_scale=4096.0)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    def clip(grad):
        bound = scaler.get_scale() if fixed else 1.0
        return grad.clamp(-bound, bound)  # culprit
    net[0].weight.register_hook(clip)
    def run(x):
        with torch.autocast("cpu", torch.float16):
            loss = (net(x).float() - 1).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()
    return run, (torch.randn(16, 8),)
