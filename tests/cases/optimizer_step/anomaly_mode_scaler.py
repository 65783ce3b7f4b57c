"""With anomaly detection left on, fp16 training dies on NaN in a norm's backward; the scaler would have skipped that
step and gone on.

Anomaly mode raises on the overflow by which a scaler finds its scale. Fix: turn anomaly detection off.
"""
import contextlib
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "anomaly-mode-with-scaler"
RAISES = True
SETTINGS = dict(dtype="float16", mode="train", autocast=False)
LOW = torch.float16

class Unit(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.mix, self.time, self.norm = nn.Conv2d(c, c, 1), nn.Conv2d(c, c, (3, 1), padding=(1, 0)), nn.BatchNorm2d(c)
        self.register_buffer("bones", (torch.eye(5) + torch.eye(5).roll(1, 0)) / 2)

    def forward(self, x):
        return F.relu(x + self.norm(self.time(F.relu(self.mix(x @ self.bones)))))

class Trainer(nn.Module):
    def __init__(self, watch, c=8):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Conv2d(3, c, 1), Unit(c), Unit(c)), nn.Linear(c, 4)
        self.opt, self.watch = torch.optim.SGD(self.parameters(), 0.05, 0.9), watch
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** 19)

    def forward(self, joints, action):
        with torch.autograd.detect_anomaly() if self.watch else contextlib.nullcontext():  # culprit
            with torch.autocast("cpu", dtype=LOW):
                loss = F.cross_entropy(self.head(self.body(joints).mean((2, 3))), action)
            self.scaler.scale(loss).backward()  # culprit
        self.scaler.step(self.opt)
        self.scaler.update()
        self.opt.zero_grad()
        return loss.detach()

def build(fixed=False):
    torch.manual_seed(0)
    return Trainer(watch=not fixed), (torch.randn(4, 3, 8, 5), torch.randint(4, (4,)))
