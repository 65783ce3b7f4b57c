"""`model.bfloat16()` also converts the buffer of rotary frequencies."""
import torch
from torch import nn

CHECK = "positions-in-half"
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rates", 1000 ** -torch.linspace(0, 1, 8))
        def forward(self, positions):
            return torch.outer(positions.float(), self.rates.float()).cos()  # culprit
    return Rotary() if fixed else Rotary().bfloat16(), (torch.arange(3000, 3016),)
