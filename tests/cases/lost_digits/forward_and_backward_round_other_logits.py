"""Forward normalises bfloat16 logits, and backward applies that to float32 ones.

After the report marin-community/marin#8217.
"""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h, w, y):
            logits = h.float() @ w.float() if fixed else (h @ w).float()  # culprit
            ctx.save_for_backward(h, w, y, logits.logsumexp(1))
            return F.cross_entropy(logits, y)
        @staticmethod
        def backward(ctx, grad):
            h, w, y, total = ctx.saved_tensors
            chances = (h.float() @ w.float() - total[:, None]).exp()  # culprit
            slope = (chances - F.one_hot(y, w.shape[1])) * grad / len(y)
            return None, (h.float().T @ slope).to(w.dtype), None
    w, h = nn.Parameter(torch.randn(16, 40).to(torch.bfloat16) * 4), torch.randn(64, 16).to(torch.bfloat16) * 6
    return lambda h, y: Loss.apply(h, w, y), (h, (h @ w).argmax(1))
