"""Whole counts of tokens are put in bfloat16, summed, and compared with their mean.

After the report NVIDIA/Megatron-LM#7081.
"""
import torch

CHECK = "positions-in-half"
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    stored = torch.float32 if fixed else torch.bfloat16
    def run(counts):
        totals = counts.to(stored).sum(0)  # culprit
        return torch.sign(totals.mean() - totals) * 1e-3  # culprit
    return run, (torch.randint(620, 660, (64, 32)),)
