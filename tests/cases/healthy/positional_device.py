"""A function opens autocast with a positional device argument. Compiling this once crashed dynamo; it now gives one
graph, so nothing should be reported.
"""
import torch

SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def product(a, b):
    with torch.autocast("cpu"):
        return a @ b

def build():
    torch.manual_seed(0)
    return product, (torch.randn(8, 8), torch.randn(8, 8))
