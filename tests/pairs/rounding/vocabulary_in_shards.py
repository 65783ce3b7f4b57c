"""A loss over a vocabulary that is split over two ranks, simulated in one process."""

import torch
import torch.nn.functional as F
from torch import nn

A = B = dict(dtype="bfloat16", mode="train")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()), nn.Linear(32, 64, bias=False)

    def forward(self, x, labels, sharded):
        h = self.body(x)
        if not sharded:
            return F.cross_entropy(self.head(h), labels)
        shards = [F.linear(h, weight).float() for weight in self.head.weight.chunk(2)]
        total = torch.stack([shard.logsumexp(-1) for shard in shards]).logsumexp(0)
        picked = sum(shard.gather(1, labels[:, None] % 32)[:, 0] * (labels // 32 == rank) for rank, shard in enumerate(shards))
        return (total - picked).mean()


def build():
    torch.manual_seed(14)
    model, x, labels = Net(), torch.randn(24, 16), torch.randint(64, (24,))
    return (model, (x, labels, False)), (model, (x, labels, True))


TRUTH = dict(verdict="rounding", cause=None, modules=[], why="The same loss, summed in another order.")
