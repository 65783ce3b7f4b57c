"""All but the best logits are set to -inf before sampling."""
import math
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build():
    torch.manual_seed(0)
    fc = nn.Linear(8, 50)
    def run(x):
        logits = fc(x)
        logits[logits < logits.topk(5).values[:, -1:]] = -math.inf
        return torch.multinomial(logits.softmax(-1), 1), logits.argmax(-1)
    return run, (torch.randn(40, 8),)
