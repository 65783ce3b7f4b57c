"""`unscale_` is called between two backward passes."""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "scaler-order"
SETTINGS = dict(dtype="float16", mode="train", autocast=False)

def training(step, dtype=torch.float32):
    fc, scaler = nn.Linear(8, 2).to(dtype), torch.amp.GradScaler("cpu", init_scale=512.0)
    optimizer = torch.optim.SGD(fc.parameters(), lr=0.1)
    def loss(x):
        with torch.autocast("cpu", torch.float16):
            return F.mse_loss(fc(x), x[:, :2])
    return lambda x: step(fc, optimizer, scaler, lambda: loss(x)), (torch.randn(16, 8),)

def build(fixed=False):
    torch.manual_seed(0)
    def step(fc, optimizer, scaler, loss):
        for index in range(2):
            scaler.scale(loss()).backward()
            if index == fixed:
                scaler.unscale_(optimizer)  # culprit
        scaler.step(optimizer)
    return training(step)
