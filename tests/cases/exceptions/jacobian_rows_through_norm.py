"""A multi-task trainer that takes one gradient per loss with vmap raises a dtype error under autocast; one plain
backward works.

vmap's rule for the norm's backward does not take a half input with float32 statistics. Fix: give the norm a float32
input.
"""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "dtype-mismatch"
RAISES = True
SETTINGS = dict(dtype="float16", mode="train", autocast=False)
LOW = torch.float16

class Block(nn.Module):
    def __init__(self, d):
        super().__init__()
        self.fc, self.norm, self.drop = nn.Linear(d, d), nn.BatchNorm1d(d), nn.Dropout(0.1)

    def forward(self, x):
        h = self.norm(self.fc(x))  # culprit
        return self.drop(F.relu(h))

class BlockFixed(Block):
    def forward(self, x):
        h = self.norm(self.fc(x).float())
        return self.drop(F.relu(h))

class Trainer(nn.Module):
    def __init__(self, block, d=16):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(6, d), block(d), block(d))
        self.kind, self.size = nn.Linear(d, 3), nn.Linear(d, 1)

    def forward(self, x, kind, size):
        with torch.autocast("cpu", dtype=LOW):
            h = self.trunk(x)
            losses = torch.stack([F.cross_entropy(self.kind(h), kind), F.mse_loss(self.size(h)[:, 0], size)])
        shared = [p for p in self.trunk.parameters() if p.ndim == 2]
        def row(seed):
            return torch.autograd.grad(losses, shared, seed, retain_graph=True)  # culprit
        rows = torch.cat([g.flatten(1) for g in torch.vmap(row)(torch.eye(2))], 1)
        weights = 1 / rows.norm(dim=1)
        (losses * weights / weights.sum()).sum().backward()
        return losses.detach()

def build(fixed=False):
    torch.manual_seed(0)
    block = BlockFixed if fixed else Block
    return Trainer(block), (torch.randn(32, 6), torch.randint(3, (32,)), torch.randn(32))
