"""A router's bfloat16 bias is not changed by steps of 0.001.

After the report NVIDIA/Megatron-LM#1482.
"""
import torch
from torch import nn

CHECK = "update-rounds-away"
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    stored = torch.float32 if fixed else torch.bfloat16
    router = nn.Module()
    router.register_buffer("bias", (0.6 + torch.rand(16)).to(stored))
    def run(load):
        router.bias += 1e-3 * torch.sign(load.mean() - load)  # culprit
        return router.bias.clone()
    return run, (torch.rand(16) * 100,)
