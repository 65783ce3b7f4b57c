"""A bf16 state-space layer is far from its fp32 run late in a chunk: decays are differences of one large running sum.

The running log-decay reaches hundreds, where bf16 steps by 2 or 4. Fix: keep the log-decay in fp32.
"""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)
LOW = torch.bfloat16

class Mixer(nn.Module):
    def __init__(self, d, heads=2, state=8):
        super().__init__()
        self.sizes, self.heads = [d, d, state, state, heads], heads
        self.norm, self.inp, self.out = nn.RMSNorm(d), nn.Linear(d, sum(self.sizes)), nn.Linear(d, d)
        self.conv, self.post = nn.Conv1d(d, d, 4, padding=3, groups=d), nn.RMSNorm(d)
        self.log_rate = nn.Parameter(torch.tensor([1.0, 2.0]))

    def log_decay(self, dt):
        return -self.log_rate.exp() * dt  # culprit

    def forward(self, u):
        z, x, b, c, dt = self.inp(self.norm(u)).split(self.sizes, -1)
        x = F.silu(self.conv(x.mT)[..., :u.shape[1]]).mT.unflatten(-1, (self.heads, -1)).transpose(1, 2)
        dt = F.softplus(3 * dt)
        total = self.log_decay(dt).mT.cumsum(-1)  # culprit
        gaps = total[..., :, None] - total[..., None, :]  # culprit
        later = torch.ones(gaps.shape[-2:], dtype=torch.bool).triu(1)
        decay = gaps.masked_fill(later, -torch.inf).exp().to(u.dtype)
        y = ((c @ b.mT)[:, None] * decay) @ (x * dt.mT[..., None])
        return u + self.out(self.post(y.transpose(1, 2).flatten(2) * F.silu(z)))

class MixerFixed(Mixer):
    def log_decay(self, dt):
        return -self.log_rate.float().exp() * dt.float()

class Model(nn.Module):
    def __init__(self, mixer, d=16):
        super().__init__()
        self.embed, self.layers, self.head = nn.Embedding(30, d), nn.Sequential(mixer(d), mixer(d)), nn.Linear(d, 30)

    def forward(self, ids):
        logits = self.head(self.layers(self.embed(ids))).float()
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

def build(fixed=False):
    torch.manual_seed(0)
    mixer = MixerFixed if fixed else Mixer
    return Model(mixer).to(LOW), (torch.randint(30, (2, 128)),)
