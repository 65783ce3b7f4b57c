"""Private training: one gradient per sample by vmap(grad) under autocast, clipped, summed and noised in fp32."""
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad_and_value, vmap

SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)
LOW = torch.bfloat16

class Trainer(nn.Module):
    def __init__(self, d=24):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(10, d), nn.GELU(), nn.Dropout(0.1), nn.Linear(d, d), nn.Tanh(), nn.Linear(d, 4))

    def one(self, params, x, y):
        with torch.autocast("cpu", dtype=LOW):
            logits = functional_call(self.net, params, (x[None],))
        return F.cross_entropy(logits.float(), y[None])

    def forward(self, x, y):
        params = {k: p.detach() for k, p in self.net.named_parameters()}
        grads, losses = vmap(grad_and_value(self.one), (None, 0, 0), randomness="different")(params, x, y)
        lengths = torch.cat([g.flatten(1) for g in grads.values()], 1).norm(dim=1)
        factor = (1.0 / (lengths + 1e-6)).clamp(max=1)
        for k, p in params.items():
            p.sub_(0.1 * (torch.einsum("b,b...->...", factor, grads[k]) + 0.5 * torch.randn_like(p)) / len(x))
        return losses.mean()

def build():
    torch.manual_seed(0)
    return Trainer(), (torch.randn(16, 10), torch.randint(4, (16,)))
