"""A memory-saving loss gives the same value as the plain one, but a worse gradient for the head the more chunks there
are.

The weight's gradient is rounded to bf16 after each of 512 chunks. Fix: sum the chunks in fp32.
"""
import torch
from torch import nn

CHECK = "accumulation-stalls"
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)
LOW = torch.bfloat16

class ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, target, total_dtype):
        ctx.save_for_backward(hidden, weight, target)
        ctx.total_dtype = total_dtype
        return nn.functional.cross_entropy((hidden @ weight.T).float(), target)

    @staticmethod
    def backward(ctx, grad):
        hidden, weight, target = ctx.saved_tensors
        slope = (hidden @ weight.T).float().softmax(-1) - nn.functional.one_hot(target, len(weight))
        slope = (slope * grad / len(target)).to(hidden.dtype)
        total = torch.zeros_like(weight, dtype=ctx.total_dtype)  # culprit
        for rows, inputs in zip(slope.split(2), hidden.split(2)):
            total += rows.T @ inputs  # culprit
        return slope @ weight, total.to(weight.dtype), None, None

class Net(nn.Module):
    def __init__(self, total_dtype):
        super().__init__()
        self.body, self.head, self.total_dtype = nn.Linear(8, 8), nn.Linear(8, 16, bias=False), total_dtype

    def forward(self, x, target):
        return ChunkedLoss.apply(self.body(x).relu(), self.head.weight, target, self.total_dtype)

def build(fixed=False):
    torch.manual_seed(0)
    total_dtype = torch.float32 if fixed else LOW
    return Net(total_dtype).to(LOW), (torch.randn(1024, 8).to(LOW), (torch.rand(1024) ** 3 * 16).long())
