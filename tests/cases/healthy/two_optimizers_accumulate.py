"""One scaler, two optimizers, three micro-batches, clipping and an fp32 average, all in the right order."""
import torch
from torch import nn

SETTINGS = dict(dtype="float16", mode="train", autocast=False)
LOW, SCALE = torch.float16, 1024.0

class Trainer(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 16), nn.Linear(16, 2)
        self.opts = [torch.optim.AdamW(self.body.parameters(), lr=1e-3), torch.optim.SGD(self.head.parameters(), lr=0.1)]
        self.scaler = torch.amp.GradScaler(self.head.weight.device.type, init_scale=SCALE)
        self.register_buffer("average", self.head.weight.detach().clone())

    def forward(self, xs, ys):
        for x, y in zip(xs, ys):
            with torch.autocast(x.device.type, dtype=LOW):
                loss = nn.functional.mse_loss(self.head(self.body(x).relu()), y) / len(xs)
            self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.opts[1])
        nn.utils.clip_grad_norm_(self.head.parameters(), 0.5)
        for opt in self.opts:
            self.scaler.step(opt)
            opt.zero_grad()
        self.scaler.update()
        self.average.lerp_(self.head.weight.detach(), 0.01)
        return loss.detach()

def build():
    torch.manual_seed(0)
    return Trainer(), (torch.randn(3, 16, 8), torch.randn(3, 16, 2))
