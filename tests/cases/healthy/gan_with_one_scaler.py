"""Two optimizers and a gradient penalty share one scaler, in the right order."""
import torch
import torch.nn.functional as F
from torch import nn

SETTINGS = dict(dtype="float16", mode="train", autocast=False)

def build():
    torch.manual_seed(0)
    maker, critic, scaler = nn.Linear(4, 4), nn.Linear(4, 1), torch.amp.GradScaler("cpu", init_scale=128.0)
    first, second = (torch.optim.Adam(net.parameters()) for net in (critic, maker))
    def run(z, real):
        with torch.autocast("cpu", torch.float16):
            fake = maker(z)
            loss = F.softplus(critic(fake.detach())).float().mean() + F.softplus(-critic(real)).float().mean()
        (slope,) = torch.autograd.grad(scaler.scale(loss), real, create_graph=True)
        scaler.scale(loss + (slope / scaler.get_scale()).pow(2).sum()).backward()
        scaler.unscale_(first)
        nn.utils.clip_grad_norm_(critic.parameters(), 1.0)
        with torch.autocast("cpu", torch.float16):
            loss = F.softplus(-critic(fake)).float().mean()
        scaler.scale(loss).backward(inputs=list(maker.parameters()))
        scaler.unscale_(second)
        nn.utils.clip_grad_norm_(maker.parameters(), 1.0)
        scaler.step(first)
        scaler.step(second)
        scaler.update()
        return loss
    return run, (torch.randn(8, 4), torch.randn(8, 4, requires_grad=True))
