"""`assert_close` refuses a bfloat16 result beside a float32 one."""
import torch
from torch import nn

CHECK = "precision-exception"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 4)
    def run(x):
        y = fc(x)
        torch.testing.assert_close(y.float() if fixed else y, y.float())  # culprit
        return y
    return run, (torch.randn(3, 4),)
