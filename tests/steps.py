"""Steps of a training loop, with a scaler and clipping."""

import torch
from torch import nn

import ampexplore as ax


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))


def training_step(model, dtype, optimizer):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0)

    def step(x):
        with torch.autocast("cpu", dtype):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        if optimizer:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()

    return step


def recorded(model, dtype=torch.float16, with_optimizer=True, **settings):
    step = training_step(model, dtype, torch.optim.AdamW(model.parameters()) if with_optimizer else None)
    with ax.record(**settings) as run:
        step(torch.randn(4, 8))
    return run


def full_step(model, loss_of, dtype):
    """With fused AdamW, a scaler that is low enough to take the step, and clipping."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)

    def step(*args):
        with torch.autocast("cpu", dtype):
            loss = loss_of(*args)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    return step
