"""Preference training with an odds-ratio loss goes NaN in bf16 as soon as the model is sure of a one-token answer.

exp of a log-probability near zero rounds to 1 in bf16. Fix: upcast, and use log(-expm1).
"""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "rounded-to-singularity"
SETTINGS = dict(dtype="bfloat16", mode="train", autocast=False)
LOW = torch.bfloat16

def log_odds(logp):
    return logp - torch.log1p(-torch.exp(logp))  # culprit

def log_odds_fixed(logp):
    logp = logp.float()
    return logp - torch.where(logp < -0.693, torch.log1p(-torch.exp(logp)), torch.log(-torch.expm1(logp)))

class Policy(nn.Module):
    def __init__(self, odds, d=32):
        super().__init__()
        self.embed, self.head, self.odds = nn.Embedding(30, d), nn.Linear(d, 30), odds
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(d, 2, 64, 0.1, batch_first=True, norm_first=True) for _ in range(2))
        self.norm = nn.LayerNorm(d)
        with torch.no_grad():
            self.head.bias[7] = 10

    def mean_logp(self, ids, answer):
        h, causal = self.embed(ids[:, :-1]), torch.ones(11, 11, dtype=torch.bool).triu(1)
        for layer in self.layers:
            h = layer(h, causal)
        logp = self.head(self.norm(h)).float().log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0].to(h.dtype)  # culprit
        return (logp * answer).sum(-1) / answer.sum(-1)

    def forward(self, chosen, rejected, answer):
        good, bad = self.mean_logp(chosen, answer), self.mean_logp(rejected, answer)
        return -good.float().mean() - 0.1 * F.logsigmoid(self.odds(good) - self.odds(bad)).float().mean()

def build(fixed=False):
    torch.manual_seed(0)
    odds = log_odds_fixed if fixed else log_odds
    chosen = torch.randint(30, (6, 12))
    rejected, answer = chosen.clone(), torch.zeros(6, 11, dtype=torch.bool)
    chosen[:, -1], rejected[:, -1], answer[:, -1] = 7, 8, True
    chosen[:2, -1], rejected[:2, -1] = 8, 9
    return Policy(odds).to(LOW), (chosen, rejected, answer)
