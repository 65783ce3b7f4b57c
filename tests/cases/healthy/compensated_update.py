"""bf16 weights with a compensation buffer. Most additions change nothing, by design: the buffer carries them."""
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)
LOW = torch.bfloat16

class Trainer(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 16, bias=False)
        self.register_buffer("owed", torch.zeros(16, 16))

    def forward(self, x, y):
        weight = self.fc.weight
        for _ in range(4):
            loss = nn.functional.mse_loss(self.fc(x).float(), y)
            loss.backward()
            with torch.no_grad():
                self.owed.add_(weight.grad, alpha=-1e-3)
                before = weight.clone()
                weight.add_(self.owed)
                self.owed.add_(before.sub_(weight))
            weight.grad = None
        return loss.detach()

def build():
    torch.manual_seed(0)
    return Trainer().to(LOW), (torch.randn(8, 16).to(LOW), torch.randn(8, 16))
