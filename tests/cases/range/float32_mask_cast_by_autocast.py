"""Autocast turns a mask of float32's least number into -inf, and one row is all masked."""
import torch

CHECK = "constant-out-of-range"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    def run(q, pad):
        bias = torch.zeros(2, 4, 4).masked_fill(pad[:, None], -1e2 if fixed else torch.finfo(q.dtype).min)  # culprit
        return torch.baddbmm(bias, q, q.mT).softmax(-1)[:1 if fixed else 2]  # culprit
    return run, (torch.randn(2, 4, 4), torch.tensor([[False, False, True, True], [True] * 4]))
