"""Late in training, the orthogonalised step of an fp16 Newton-Schulz iteration points elsewhere than the fp32 one, with
no NaN.

A momentum near 1e-8 is flushed by the cast to fp16 before it is normalised. Fix: normalise in fp32, then cast.
"""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)
LOW = torch.bfloat16
ITERATE_IN = torch.float16

def iterate(x):
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x

def polar(g):
    x = g.to(ITERATE_IN)  # culprit
    x = x / x.norm().clamp(min=1e-7)  # culprit
    return iterate(x)

def polar_fixed(g):
    x = g / g.norm().clamp(min=1e-7)
    return iterate(x.to(ITERATE_IN))

class Block(nn.Module):
    def __init__(self, d):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(d), nn.Linear(d, d, bias=False), nn.Linear(d, d, bias=False)
        self.gain = nn.Parameter(torch.full((d,), 1e-5))

    def forward(self, x):
        return x + self.gain * self.down(F.silu(self.up(self.norm(x))))

class Trainer(nn.Module):
    def __init__(self, polar, d=16):
        super().__init__()
        self.embed, self.blocks, self.head = nn.Embedding(50, d), nn.Sequential(Block(d), Block(d), Block(d)), nn.Linear(d, 50)
        self.hidden, self.polar = [p for p in self.blocks.parameters() if p.ndim == 2], polar
        self.momenta = [torch.zeros_like(p) for p in self.hidden]

    def forward(self, ids, labels):
        with torch.autocast("cpu", dtype=LOW):
            loss = F.cross_entropy(self.head(self.blocks(self.embed(ids))).flatten(0, 1), labels.flatten())
        loss.backward()
        with torch.no_grad():
            for p, momentum in zip(self.hidden, self.momenta):
                momentum.lerp_(p.grad, 0.5)
                p.add_(self.polar(momentum), alpha=-0.02)
        self.zero_grad()
        return loss.detach()

def build(fixed=False):
    torch.manual_seed(0)
    orthogonalise = polar_fixed if fixed else polar
    labels = torch.randint(50, (8, 24))
    labels[:, 20:] = -100
    return Trainer(orthogonalise), (torch.randint(50, (8, 24)), labels)
