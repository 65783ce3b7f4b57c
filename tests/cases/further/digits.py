"""Digits that half precision lacks."""
import math
import torch
from torch import nn
from programs import case

@case("positions-in-half", "bfloat16")
def sinusoid_table(fixed):
    fc = nn.Linear(4, 8)
    def run(x):
        h = fc(x)
        positions = torch.arange(len(h), dtype=torch.float32 if fixed else h.dtype)  # culprit
        return h + torch.sin(positions[:, None] * 0.5 ** torch.arange(8))
    return run, (torch.randn(900, 4),)

@case("positions-in-half", "bfloat16")
def indices_packed_with_scores(fixed):
    fc, table = nn.Linear(4, 1), torch.randn(2000, 3)
    def run(x, ids):
        score = fc(x).float() if fixed else fc(x)
        packed = torch.cat([score, ids[:, None].to(score.dtype)], -1)  # culprit
        return table[packed[:, 1].long()]
    return run, (torch.randn(20, 4), torch.randint(1900, (20,)))

@case("positions-in-half", "bfloat16")
def index_rounds_past_the_end(fixed):
    fc, table = nn.Linear(4, 1), torch.randn(1000, 3)
    def run(x, steps):
        h = fc(x)
        steps = steps if fixed else steps.type_as(h)  # culprit
        return h * table[steps.long()]
    return run, (torch.randn(3, 4), torch.tensor([999, 10, 500]))

@case("positions-in-half", "bfloat16")
def positions_from_a_mask(fixed):
    fc, table = nn.Linear(4, 3), nn.Embedding(800, 3)
    def run(x, mask):
        h = fc(x)
        positions = (mask if fixed else mask.to(h.dtype)).cumsum(0)  # culprit
        return h + table(positions.long())
    return run, (torch.randn(700, 4), torch.ones(700))

@case("positions-in-half", "bfloat16", autocast=False)
def frequencies_converted_with_the_model(fixed):
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rates", 1000 ** -torch.linspace(0, 1, 8))
        def forward(self, positions):
            return torch.outer(positions.float(), self.rates.float()).cos()  # culprit
    return Rotary() if fixed else Rotary().bfloat16(), (torch.arange(3000, 3016),)

@case("positions-in-half", "bfloat16")
def causal_mask_from_half_positions(fixed):
    def run(q):
        scores = q @ q.T
        at = torch.arange(len(q)).to(torch.float32 if fixed else scores.dtype)  # culprit
        return scores.masked_fill(at[None] > at[:, None], -math.inf).softmax(-1)
    return run, (torch.randn(400, 2),)

@case("ruinous-rounding", "bfloat16")
def linear_bias_by_key_position(fixed):
    def run(q):
        scores = q[-8:] @ q.T
        bias = torch.arange(len(q)) * 0.7
        scores = scores.float() + bias if fixed else scores + bias.to(scores.dtype)  # culprit
        return scores.softmax(-1)
    return run, (torch.randn(700, 2),)

@case("ruinous-rounding", "bfloat16")
def variance_as_a_difference(fixed):
    fc = nn.Linear(8, 64)
    def run(x):
        h = fc(x) + 12
        h = h.float() if fixed else h
        return (h * h).mean(-1) - h.mean(-1) ** 2  # culprit
    return run, (torch.randn(16, 8) * 2,)

@case("ruinous-rounding", "bfloat16")
def world_coordinates(fixed):
    rotation = torch.linalg.qr(torch.randn(3, 3)).Q
    def run(points, camera):
        with torch.autocast("cpu", enabled=not fixed):
            turned = points @ rotation  # culprit
        return turned - camera
    centre = torch.full((3,), 500.0)
    return run, (centre + torch.randn(30, 3), centre @ rotation)

@case("upcast-undone", "bfloat16")
def router_meant_to_be_float32(fixed):
    fc, gate = nn.Linear(8, 8), torch.randn(8, 6) * 0.2 + 30
    def run(x):
        h = fc(x).abs()
        with torch.autocast("cpu", enabled=not fixed):
            logits = h.float() @ gate  # culprit
        return logits.softmax(-1)
    return run, (torch.randn(32, 8),)

@case("ruinous-rounding", "bfloat16")
def noise_schedule(fixed):
    fc = nn.Linear(4, 4)
    def run(x, betas):
        h = fc(x)
        alphas = 1 - (betas if fixed else betas.to(h.dtype))  # culprit
        return (1 - alphas.cumprod(0))[:, None] * h  # culprit
    return run, (torch.randn(100, 4), torch.linspace(1e-4, 2e-3, 100))

@case("ruinous-rounding", "bfloat16", "train")
def sequence_log_ratio(fixed):
    head = nn.Linear(4, 30)
    def run(x, reference):
        logits = head(x)
        logp = (logits.float() if fixed else logits).log_softmax(-1)[..., 0].sum(-1)  # culprit
        return logp - reference
    x = torch.randn(6, 200, 4)
    return run, (x, head(x).log_softmax(-1)[..., 0].sum(-1).detach() + torch.randn(6) * 3)

@case("update-rounds-away", "bfloat16", autocast=False)
def moving_average_of_weights(fixed):
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("shadow", torch.randn(64).to(torch.float32 if fixed else torch.bfloat16))
        def forward(self, weight):
            self.shadow.mul_(0.999).add_(weight, alpha=0.001)  # culprit
    return Average(), (torch.randn(64),)

@case("update-rounds-away", "bfloat16", "train", autocast=False)
def small_steps_on_bfloat16_weights(fixed):
    fc = nn.Linear(8, 8).to(torch.float32 if fixed else torch.bfloat16)
    optimizer = torch.optim.AdamW(fc.parameters(), lr=1e-5)
    def run(x):
        with torch.autocast("cpu"):
            loss = fc(x).pow(2).mean()
        loss.backward()
        optimizer.step()  # culprit
        return loss
    return run, (torch.randn(4, 8),)

@case("accumulation-stalls", "bfloat16")
def euler_steps(fixed):
    fc = nn.Linear(2, 4)
    def run(x):
        state = fc(x) + 4
        state = state.float() if fixed else state
        for _ in range(150):
            state += 0.005  # culprit
        return state
    return run, (torch.randn(3, 2),)

@case("ruinous-rounding", "bfloat16")
def histogram_by_index_put(fixed):
    fc = nn.Linear(2, 1)
    def run(x, bins):
        weights = fc(x).sigmoid().squeeze(-1)
        weights = weights.float() if fixed else weights
        totals = weights.new_zeros(2)  # culprit
        return totals.index_put_((bins,), weights, accumulate=True)  # culprit
    return run, (torch.randn(4000, 2), torch.randint(2, (4000,)))

@case(None, "bfloat16", "train")
def short_positions_are_exact(fixed):
    fc = nn.Linear(4, 8)
    def run(x):
        h = fc(x)
        positions = torch.arange(len(h), dtype=h.dtype)
        return h + torch.sin(positions[:, None].float() * 0.5 ** torch.arange(8))
    return run, (torch.randn(200, 4),)

@case(None, "bfloat16")
def lengths_as_a_divisor(fixed):
    fc = nn.Linear(4, 8)
    def run(x, lengths):
        h = fc(x)
        return h / lengths.to(h.dtype)[:, None]
    return run, (torch.randn(3, 4), torch.tensor([777, 1001, 333]))

@case(None, "bfloat16")
def series_with_vanishing_terms(fixed):
    fc = nn.Linear(4, 8)
    def run(x):
        h = fc(x).sigmoid()
        total = term = torch.ones_like(h)
        for k in range(1, 25):
            term = term * h / k
            total = total + term
        return total
    return run, (torch.randn(3, 4),)

@case(None, "bfloat16", "train")
def mean_that_is_near_zero(fixed):
    fc = nn.Linear(8, 32)
    x = torch.randn(16, 8)
    fc.bias.data -= fc(x).mean().detach() - 1e-5
    return lambda x: fc(x).mean(), (x,)

@case(None, "bfloat16", "train")
def deep_residual_stack(fixed):
    layers = nn.ModuleList(nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.ReLU()) for _ in range(24))
    def run(x):
        x = x.bfloat16()
        for layer in layers:
            x = x + 0.1 * layer(x)
        return x.float().pow(2).mean()
    return run, (torch.randn(8, 16),)

@case(None, "bfloat16", "train")
def convolutions_with_batch_norm(fixed):
    blocks = [m for _ in range(4) for m in (nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.1))]
    return nn.Sequential(*blocks, nn.MaxPool2d(2), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)), (torch.randn(4, 4, 8, 8),)
