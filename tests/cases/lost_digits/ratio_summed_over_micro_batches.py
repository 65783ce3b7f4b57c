"""320 ratios near 1 are added up in bfloat16.

After the report PrimeIntellect-ai/prime-rl#568.
"""
import torch

CHECK = "accumulation-stalls"
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    stored = torch.float32 if fixed else torch.bfloat16
    def run(ratios):
        metrics = {"ratio": torch.zeros((), dtype=stored)}  # culprit
        for batch in ratios:
            metrics["ratio"] += batch.mean()  # culprit
        return metrics["ratio"] / len(ratios)
    return run, ((1 + torch.randn(320, 8) / 100).to(torch.bfloat16),)
