"""Two close log-probabilities are rounded to bfloat16, and subtracted.

After the report OpenRLHF/OpenRLHF#634.
"""
import torch

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    stored = torch.float32 if fixed else torch.bfloat16
    def chosen(logits, tokens):
        logits = logits.to(stored)
        return logits.log_softmax(-1).gather(-1, tokens)  # culprit
    def run(policy, reference, tokens):
        return chosen(policy, tokens) - chosen(reference, tokens)  # culprit
    reference = torch.randn(48, 500)
    return run, ((reference + 0.05 * torch.randn(48, 500)).to(torch.bfloat16), reference.to(torch.bfloat16), torch.randint(500, (48, 1)))
