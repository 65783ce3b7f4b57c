"""A no_grad pass and then a training pass through the same layer in one autocast region. Older releases lost the weight
gradients here; 2.13 does not, so a rule that only matches the pattern is a false alarm.
"""
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train")

class Recycle(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head = nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, x):
        with torch.no_grad():
            draft = self.fc(x).tanh()
        return self.head(self.fc(x + draft))

def build():
    torch.manual_seed(0)
    return Recycle(), (torch.randn(6, 8),)
