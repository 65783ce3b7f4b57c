"""Chunked scoring into a preallocated buffer raises a dtype error, though the same product without out= works.

Calls with out= bypass autocast, so a bf16 query meets an fp32 bank. Fix: use the out-of-place call and assign its
result.
"""
import torch

CHECK = "in-place-or-out"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def score(x, proj, bank):
    query = x @ proj
    scores = torch.empty(len(x), bank.shape[1])
    for lo in range(0, len(x), 4):
        torch.mm(query[lo:lo + 4], bank, out=scores[lo:lo + 4])  # culprit
    return scores

def score_fixed(x, proj, bank):
    query = x @ proj
    scores = torch.empty(len(x), bank.shape[1])
    for lo in range(0, len(x), 4):
        scores[lo:lo + 4] = torch.mm(query[lo:lo + 4], bank)
    return scores

def build(fixed=False):
    torch.manual_seed(0)
    return score_fixed if fixed else score, (torch.randn(8, 6), torch.randn(6, 6), torch.randn(6, 10))
