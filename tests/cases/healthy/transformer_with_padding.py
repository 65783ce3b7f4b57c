"""A whole transformer with a causal mask and a padding mask."""
import torch
from torch import nn

SETTINGS = dict(dtype="float16", mode="train", rules="cuda")

def build():
    torch.manual_seed(0)
    net = nn.Transformer(16, 2, 1, 1, 32, batch_first=True)
    pad = torch.arange(6) >= torch.tensor([[6], [3]])
    mask = nn.Transformer.generate_square_subsequent_mask(6)
    return lambda x: net(x, x, tgt_mask=mask, src_key_padding_mask=pad), (torch.randn(2, 6, 16),)
