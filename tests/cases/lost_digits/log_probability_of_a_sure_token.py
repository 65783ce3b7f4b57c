"""A log-probability near zero is a difference of two bfloat16 numbers near 20.

After the report AI-Hypercomputer/maxtext#5231.
"""
import torch

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    stored = torch.float32 if fixed else torch.bfloat16
    def run(logits):
        logits = logits.to(stored)
        total = logits.logsumexp(-1)  # culprit
        return logits[:, 0] - total  # culprit
    logits = torch.randn(40, 100) + 12
    logits[:, 0] += 8
    return run, (logits.to(torch.bfloat16),)
