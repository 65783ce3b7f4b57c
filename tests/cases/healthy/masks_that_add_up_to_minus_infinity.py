"""Two masks add up to -inf, and the code clamps the sum."""
import torch
from torch import nn

SETTINGS = dict(dtype="float16", mode="train")

def build():
    torch.manual_seed(0)
    fc = nn.Linear(8, 8)
    def run(x, pad, future):
        scores = fc(x) @ x.mT
        least = torch.finfo(scores.dtype).min
        mask = pad.to(scores.dtype) * least + future.to(scores.dtype) * least
        return torch.max(scores + mask, torch.tensor(least)).softmax(-1) @ x
    return run, (torch.randn(5, 8), torch.arange(5) > 2, torch.ones(5, 5).triu(1))
