"""One of two losses is not scaled, and its gradient is unscaled with the other."""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "scaler-order"
SETTINGS = dict(dtype="float16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    fc, scaler = nn.Linear(4, 2), torch.amp.GradScaler("cpu", init_scale=256.0)
    optimizer = torch.optim.SGD(fc.parameters(), lr=0.1)
    def run(x):
        with torch.autocast("cpu", torch.float16):
            main, extra = F.mse_loss(fc(x), x[:, :2]), fc.weight.abs().mean()
        scaler.scale(main).backward()
        (scaler.scale(extra) if fixed else extra).backward()  # culprit
        scaler.step(optimizer)
        scaler.update()
    return run, (torch.randn(6, 4),)
