"""A scaler's first scale overflows, as it is meant to."""
import torch
import torch.nn.functional as F
from torch import nn

SETTINGS = dict(dtype="float16", mode="train", autocast=False)

def build():
    torch.manual_seed(0)
    fc, scaler = nn.Linear(8, 2), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.AdamW(fc.parameters())
    def run(x):
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = F.mse_loss(fc(x), x[:, :2] * 9)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(fc.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        return loss.item()
    return run, (torch.randn(4, 8),)
