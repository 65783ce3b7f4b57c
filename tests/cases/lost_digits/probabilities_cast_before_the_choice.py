"""Nearly equal probabilities are rounded to bfloat16 before `topk`.

After the report ViperEkura/AstrAI#57.
"""
import torch
from torch import nn

CHECK = "rounding-decides-choice"
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    gate = nn.Linear(32, 32, bias=False)
    nn.init.normal_(gate.weight, std=0.006)
    experts = torch.randn(32, 12).to(torch.bfloat16)
    def run(x):
        chances = gate(x).softmax(-1)
        if not fixed:
            chances = chances.to(experts.dtype)  # culprit
        weights, chosen = torch.topk(chances, 4, dim=-1)  # culprit
        return (weights.to(torch.bfloat16).unsqueeze(-1) * experts[chosen]).sum(1)
    return run, (torch.randn(200, 32),)
