"""The divergence of two close distributions is smaller than their bfloat16 rounding.

After the report vllm-project/speculators#788.
"""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    stored = torch.float32 if fixed else torch.bfloat16
    target = (torch.randn(16, 200) * 3).to(torch.bfloat16)
    draft = nn.Parameter((target.float() + 0.02 * torch.randn(16, 200)).to(torch.bfloat16))
    def run(target):
        mine = F.log_softmax(draft, -1, dtype=stored)  # culprit
        theirs = F.softmax(target, -1, dtype=stored)  # culprit
        return F.kl_div(mine, theirs, reduction="batchmean")  # culprit
    return run, (target,)
