"""A mixture of experts that routes in float32."""
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train")

def build():
    torch.manual_seed(0)
    gate, experts = nn.Linear(8, 4), nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
    def run(x):
        weights, chosen = gate(x).softmax(-1, dtype=torch.float32).topk(2)
        out = torch.zeros_like(x)
        for index, expert in enumerate(experts):
            rows, slots = (chosen == index).nonzero(as_tuple=True)
            out = out.index_add(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return out
    return run, (torch.randn(256, 8),)
