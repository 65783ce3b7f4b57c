"""A bfloat16 teacher never moves towards its student at a rate of 0.0005."""
import torch
from torch import nn

CHECK = "update-rounds-away"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    student, teacher = nn.Linear(8, 8), nn.Linear(8, 8).to(torch.float32 if fixed else torch.bfloat16)
    def run(x):
        for slow, fast in zip(teacher.parameters(), student.parameters()):
            slow.data = slow.data * 0.9995 + fast.data.to(slow.dtype) * 0.0005  # culprit
        return teacher(x)
    return run, (torch.randn(3, 8),)
