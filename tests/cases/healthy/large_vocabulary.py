"""Most gradients of 6,000 logits are too small for float16, and do not matter."""
import torch
import torch.nn.functional as F
from torch import nn

SETTINGS = dict(dtype="float16", mode="train", rules="cuda")

def build():
    torch.manual_seed(0)
    head = nn.Linear(8, 6000)
    return lambda x, y: F.cross_entropy(head(x), y), (torch.randn(16, 8) * 6, torch.randint(6000, (16,)))
