"""Quantisation-aware training at 8 bits is as coarse as 3 bits once the model is in bf16, and fine in fp16 and fp32.

bf16's eps is 0.0078, far above every true scale, so the clamp replaces them all. Fix: clamp at the smallest normal
number.
"""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)
LOW = torch.bfloat16

class QuantLinear(nn.Linear):
    def floor(self, w):
        return torch.finfo(w.dtype).eps  # culprit

    def forward(self, x):
        w = self.weight.unflatten(1, (-1, 16))
        scale = (w.detach().abs().amax(-1, keepdim=True) / 127).clamp(min=self.floor(w))  # culprit
        rounded = (w / scale).round().clamp(-127, 127) * scale
        return F.linear(x, (w + (rounded - w).detach()).flatten(1), self.bias)

class QuantLinearFixed(QuantLinear):
    def floor(self, w):
        return torch.finfo(w.dtype).smallest_normal

class Block(nn.Module):
    def __init__(self, d, linear):
        super().__init__()
        self.norm, self.qkv, self.out = nn.RMSNorm(d), linear(d, 3 * d, bias=False), linear(d, d, bias=False)
        self.qk_norm, self.post, self.drop = nn.RMSNorm(16, eps=1e-6), nn.RMSNorm(d, eps=1e-8), nn.Dropout(0.1)
        nn.init.normal_(self.qkv.weight, std=0.01), nn.init.normal_(self.out.weight, std=0.01)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 16)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(self.qk_norm(q), self.qk_norm(k), v, is_causal=True)
        return x + self.drop(self.post(self.out(y.transpose(1, 2).flatten(2))))

class Decoder(nn.Module):
    def __init__(self, linear, d=32):
        super().__init__()
        self.embed, self.blocks, self.head = nn.Embedding(40, d), nn.Sequential(Block(d, linear), Block(d, linear)), nn.Linear(d, 40)

    def forward(self, ids):
        logits = self.head(self.blocks(self.embed(ids))).float()
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

def build(fixed=False):
    torch.manual_seed(0)
    linear = QuantLinearFixed if fixed else QuantLinear
    return Decoder(linear).to(LOW), (torch.randint(40, (4, 16)),)
