"""A minimal gated recurrence that is scanned in log space in fp32, from a state of zero whose logarithm is -inf on
purpose.
"""
import torch
import torch.nn.functional as F
from torch import nn

SETTINGS = dict(dtype="float16", mode="train", loss_scale=1024.0, rules="cuda")

class Recurrence(nn.Module):
    def __init__(self, d):
        super().__init__()
        self.norm, self.inp, self.out, self.drop = nn.LayerNorm(d), nn.Linear(d, 2 * d), nn.Linear(d, d), nn.Dropout(0.1)

    def forward(self, x, state):
        gate, value = self.inp(self.norm(x)).float().chunk(2, -1)
        log_value = torch.where(value >= 0, (value.relu() + 0.5).log(), F.logsigmoid(value))
        kept = F.pad(F.logsigmoid(-gate).cumsum(1), (0, 0, 1, 0))
        terms = torch.cat([state.log(), F.logsigmoid(gate) + log_value], 1)
        h = (kept + (terms - kept).logcumsumexp(1)).exp()[:, 1:]
        return x + self.drop(self.out(h))

class Model(nn.Module):
    def __init__(self, d=16):
        super().__init__()
        self.embed, self.layers, self.head = nn.Embedding(30, d), nn.ModuleList(Recurrence(d) for _ in range(3)), nn.Linear(d, 30)

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, torch.zeros(len(ids), 1, 16))
        return F.cross_entropy(self.head(x)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

def build():
    torch.manual_seed(0)
    return Model(), (torch.randint(30, (2, 200)),)
