"""The small models that several groups run. Each builder gives `model, args, kwargs`, on the CPU."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from .checks import need


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 32), nn.Linear(32, 32)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(2))

    def forward(self, ids):
        h = checkpoint(self.layers[1], self.layers[0](self.embed(ids)), use_reentrant=False)
        return F.cross_entropy(self.head(h).flatten(0, 1), ids.flatten())


class Convolutions(nn.Sequential):
    def __init__(self):
        super().__init__(
            *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Dropout(0.2)),
            *(nn.GroupNorm(2, 8), nn.Flatten(), nn.Linear(288, 4)),
        )

    def forward(self, images):
        return super().forward(images).logsumexp(1).mean()


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0].square().mean()


class Attention(nn.Module):
    def __init__(self, dropout=0.0, mask=None, head=32):
        super().__init__()
        self.qkv, self.out = nn.Linear(2 * head, 6 * head), nn.Linear(2 * head, 2 * head)
        self.dropout, self.head = dropout, head
        self.register_buffer("mask", mask)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, self.head)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v, self.mask, self.dropout).transpose(1, 2).flatten(2))


def causal(tokens):
    return torch.ones(tokens, tokens, dtype=torch.bool).tril()


OWN = {
    "blocks": lambda: (Blocks(), (torch.randint(32, (2, 16)),), {}),
    "convolutions": lambda: (Convolutions(), (torch.randn(2, 3, 8, 8),), {}),
    "recurrent": lambda: (Recurrent(8, 8), (torch.randn(4, 2, 8),), {}),
}
NAMES = [*OWN, "gpt2", "llama", "t5", "vit"]


def build(name, device):
    if name in OWN:
        model, args, kwargs = OWN[name]()
    else:
        need("transformers", "pytest")
        import models

        model, args, kwargs = models.build(name)
    return model.to(device), *tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs))
