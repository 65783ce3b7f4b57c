"""Early in training an expert layer sends many tokens to other experts than fp32 would.

Near-equal probabilities become equal in bf16, and top-k breaks the tie by position. Fix: select in fp32 and cast
only the selected weights.
"""
import torch
from torch import nn

CHECK = "rounding-decides-choice"
SETTINGS = dict(dtype="bfloat16", mode="train")

class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.bank = nn.Linear(16, 64, bias=False), nn.Linear(16, 64 * 4)
        nn.init.normal_(self.router.weight, std=0.02)

    def choose(self, chances, dtype):
        chances = chances.to(dtype)  # culprit
        return chances.topk(2)  # culprit

    def forward(self, x):
        answers = self.bank(x).unflatten(-1, (64, 4))
        with torch.autocast(x.device.type, enabled=False):
            chances = self.router(x).softmax(-1)
        share, chosen = self.choose(chances, answers.dtype)
        picked = answers.gather(1, chosen[..., None].expand(-1, -1, 4))
        return (picked * share[..., None]).sum(1)

class ExpertsFixed(Experts):
    def choose(self, chances, dtype):
        share, chosen = chances.topk(2)
        return share.to(dtype), chosen

def build(fixed=False):
    torch.manual_seed(0)
    cls = ExpertsFixed if fixed else Experts
    return cls(), (torch.randn(96, 16),)
