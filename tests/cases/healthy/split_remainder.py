"""A number is split on purpose into a bf16 part and the remainder. Together they are exact."""
import torch

SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def split(update, carried):
    wanted = update + carried
    sent = wanted.to(torch.bfloat16)
    return sent, wanted - sent.float()

def build():
    torch.manual_seed(0)
    return split, (torch.randn(16, 16), torch.randn(16, 16) * 1e-3)
