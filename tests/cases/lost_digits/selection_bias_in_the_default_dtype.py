"""A bias near 6 leaves bfloat16 scores few digits before `topk`.

After the report PrimeIntellect-ai/prime-rl#3411.
"""
import torch

CHECK = "rounding-decides-choice"
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    stored = torch.float32 if fixed else torch.bfloat16
    bias, experts = 6 + torch.randn(24) / 20, torch.randn(24, 10)
    def run(scores):
        ranked = scores.sigmoid().to(stored) + bias.to(stored)  # culprit
        return experts[ranked.topk(2).indices].sum(1)  # culprit
    return run, (torch.randn(128, 24),)
