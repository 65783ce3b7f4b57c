"""Five Newton-Schulz steps in bf16 on fp32 momentum, as the optimizer is meant to run, with AdamW for the rest."""
import torch
import torch.nn.functional as F
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)
LOW = torch.bfloat16

class Trainer(nn.Module):
    def __init__(self, d=32):
        super().__init__()
        self.embed, self.head = nn.Embedding(40, d), nn.Linear(d, 40)
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(d, 2, 64, 0.1, "gelu", batch_first=True, norm_first=True) for _ in range(2)))
        hidden = [p for p in self.layers.parameters() if p.ndim == 2]
        self.muon = torch.optim.Muon(hidden, lr=0.02)
        self.adam = torch.optim.AdamW([p for p in self.parameters() if all(p is not h for h in hidden)], 1e-3)

    def forward(self, ids, labels):
        with torch.autocast("cpu", dtype=LOW):
            loss = F.cross_entropy(self.head(self.layers(self.embed(ids))).flatten(0, 1), labels.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)
        self.muon.step(), self.adam.step()
        self.zero_grad()
        return loss.detach()

def build():
    torch.manual_seed(0)
    return Trainer(), (torch.randint(40, (4, 12)), torch.randint(40, (4, 12)))
