"""Python's `sum` adds up 700 bfloat16 rows.

After the report jax-ml/ml_dtypes#63.
"""
import torch

CHECK = "accumulation-stalls"
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    stored = torch.float32 if fixed else torch.bfloat16
    def run(rows):
        total = sum(rows.to(stored).unbind(0))  # culprit
        return rows - total / len(rows)
    return run, (torch.rand(700, 4).to(torch.bfloat16),)
