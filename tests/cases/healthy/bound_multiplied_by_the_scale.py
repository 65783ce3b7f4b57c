"""Scaled gradients are clipped to a bound that is scaled too."""
import torch
import torch.nn.functional as F
from torch import nn

SETTINGS = dict(dtype="float16", mode="train", autocast=False)

def training(step, dtype=torch.float32):
    fc, scaler = nn.Linear(8, 2).to(dtype), torch.amp.GradScaler("cpu", init_scale=512.0)
    optimizer = torch.optim.SGD(fc.parameters(), lr=0.1)
    def loss(x):
        with torch.autocast("cpu", torch.float16):
            return F.mse_loss(fc(x), x[:, :2])
    return lambda x: step(fc, optimizer, scaler, lambda: loss(x)), (torch.randn(16, 8),)

def build():
    torch.manual_seed(0)
    def step(fc, optimizer, scaler, loss):
        for _ in range(2):
            scaler.scale(loss()).backward()
        for p in fc.parameters():
            p.grad.div_(2)
        nn.utils.clip_grad_norm_(fc.parameters(), 0.5 * scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()
    return training(step)
