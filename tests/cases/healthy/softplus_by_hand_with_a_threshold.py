"""`exp` overflows only where `where` takes the other branch."""
import torch
from torch import nn

SETTINGS = dict(dtype="float16", mode="train")

def build():
    torch.manual_seed(0)
    fc = nn.Linear(8, 8)
    def run(x):
        with torch.no_grad():
            h = fc(x) * 20
            soft = torch.where(h > 10, h, h.exp().log1p())
        return soft * fc(x)
    return run, (torch.randn(16, 8),)
