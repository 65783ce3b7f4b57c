"""Steps of 0.005 do not change a bfloat16 state near 4."""
import torch
from torch import nn

CHECK = "accumulation-stalls"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(2, 4)
    def run(x):
        state = fc(x) + 4
        state = state.float() if fixed else state
        for _ in range(150):
            state += 0.005  # culprit
        return state
    return run, (torch.randn(3, 2),)
