"""Expanded squared distances cancel in bfloat16, so other codes are chosen.

After the report xingchensong/S3Tokenizer#28.
"""
import torch

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    stored = torch.float32 if fixed else torch.bfloat16
    codes = (3 + torch.randn(64, 16) / 2).to(torch.bfloat16)
    def run(x):
        x, book = x.to(stored), codes.to(stored)
        far = x.square().sum(1, keepdim=True) - 2 * x @ book.T + book.square().sum(1)  # culprit
        return far.argmin(1)  # culprit
    return run, ((3 + torch.randn(200, 16) / 2).to(torch.bfloat16),)
