"""With dropout switched off, an alignment model under bf16 autocast still loses a few rows of its input at random.

A bf16 uniform draw is exactly 0 once in a few hundred, and then fails the strict comparison with a rate of 0. Fix:
draw in fp32 and compare with >=.
"""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def keep_rows(like, rate):
    draw = torch.rand_like(like[:, :1, :1])  # culprit
    return (draw > rate) / (1 - rate)  # culprit

def keep_rows_fixed(like, rate):
    draw = torch.rand_like(like[:, :1, :1], dtype=torch.float32)
    return (draw >= rate) / (1 - rate)

class Layer(nn.Module):
    def __init__(self, d, keep):
        super().__init__()
        self.norm, self.qkv, self.out, self.keep = nn.LayerNorm(d), nn.Linear(d, 3 * d), nn.Linear(d, d), keep
        self.mlp = nn.Sequential(nn.LayerNorm(d), nn.Linear(d, 2 * d), nn.SiLU(), nn.Linear(2 * d, d))
        nn.init.normal_(self.out.weight, std=0.5)

    def forward(self, rows, present):
        q, k, v = self.qkv(self.norm(rows)).chunk(3, -1)
        update = self.out(F.scaled_dot_product_attention(q, k, v, present))
        rows = rows + self.keep(rows, 0.15 if self.training else 0.0) * update  # culprit
        return rows + self.mlp(rows)

class Alignment(nn.Module):
    def __init__(self, keep, d=16):
        super().__init__()
        self.inp, self.layers, self.head = nn.Linear(21, d), nn.ModuleList(Layer(d, keep) for _ in range(2)), nn.Linear(d, 21)

    def forward(self, residues, present):
        rows = self.inp(F.one_hot(residues, 21).float())
        for layer in self.layers:
            rows = layer(rows, present)
        return self.head(rows)

def build(fixed=False):
    torch.manual_seed(0)
    keep = keep_rows_fixed if fixed else keep_rows
    return Alignment(keep).eval(), (torch.randint(21, (2048, 6)), (torch.arange(6) < 5)[None])
