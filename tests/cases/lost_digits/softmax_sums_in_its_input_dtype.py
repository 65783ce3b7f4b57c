"""A softmax adds up 400 terms one by one in bfloat16.

After the report pytorch/executorch#20090.
"""
import torch

CHECK = "accumulation-stalls"
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    stored = torch.float32 if fixed else torch.bfloat16
    def run(x):
        powers = (x - x.max()).exp()
        total = torch.zeros(len(x), dtype=stored)  # culprit
        for column in powers.unbind(1):
            total = total + column  # culprit
        return powers / total[:, None]
    return run, (torch.randn(2, 400).to(torch.bfloat16) / 50,)
