"""A sentence's embedding changes when it is padded into a batch."""
import torch
import torch.nn.functional as F
from torch import nn

A = dict(dtype="bfloat16", mode="no_grad")
B = dict(dtype="bfloat16", mode="no_grad")


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.attention = nn.Embedding(50, 32), nn.MultiheadAttention(32, 4, batch_first=True)
        self.norm, self.project = nn.LayerNorm(32), nn.Linear(32, 24)

    def forward(self, ids):
        x = self.words(ids)
        x = self.norm(x + self.attention(x, x, x, key_padding_mask=ids == 0, need_weights=False)[0])
        pooled = x.mean(1)  # culprit
        return F.normalize(self.project(pooled), dim=-1)


def build():
    torch.manual_seed(9)
    model, batch = Encoder().eval(), torch.randint(1, 50, (4, 12))
    batch[0, 7:] = 0
    return (model, (batch[:1, :7].clone(),)), (lambda ids: model(ids)[:1], (batch,))


TRUTH = dict(verdict="differs", cause="logic", modules=[])
