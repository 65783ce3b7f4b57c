"""Mean pooling is right for small graphs and wrong for large ones.

Adding ones in bf16 stops at 256. Fix: scatter in fp32.
"""
import torch
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="train")

class Pool(nn.Module):
    def __init__(self):
        super().__init__()
        self.node, self.head = nn.Linear(6, 8), nn.Linear(8, 3)

    def mean(self, h, graph):
        total = h.new_zeros(3, 8).scatter_add_(0, graph[:, None].expand_as(h), h)  # culprit
        size = h.new_zeros(3).index_add_(0, graph, h.new_ones(len(graph)))  # culprit
        return total / size[:, None]

    def forward(self, x, graph):
        return self.head(self.mean(self.node(x).relu(), graph))

class PoolFixed(Pool):
    def mean(self, h, graph):
        return super().mean(h.float(), graph)

def build(fixed=False):
    torch.manual_seed(0)
    cls = PoolFixed if fixed else Pool
    graph = torch.arange(3).repeat_interleave(torch.tensor([40, 700, 1200]))
    return cls(), (torch.randn(len(graph), 6), graph)
