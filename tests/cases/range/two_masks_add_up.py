"""Negative scores plus float16's least number are -inf, and one row is all masked."""
import torch

CHECK = "constant-out-of-range"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    def run(q, pad):
        scores = q @ q.mT - 40
        bias = pad[:, None].to(scores.dtype) * torch.finfo(scores.dtype).min  # culprit
        masked = scores.masked_fill(pad[:, None], -6e4) if fixed else scores + bias  # culprit
        return masked.softmax(-1)
    return run, (torch.randn(2, 4, 4), torch.tensor([[False, False, True, True], [True] * 4]))
