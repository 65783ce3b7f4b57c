"""Diagnosis, repair, plans and comparisons ask one judge, so they agree on which results are off."""

import random

import pytest
import torch
from helpers import line_of
from torch import nn

import ampexplore as ax

TOLERANCE = 0.05
FILLS = [None, -torch.inf, -1e4, -1e9, torch.finfo(torch.bfloat16).min]


class Heads(nn.Module):
    """Of its heads, the one called "scores" loses its digits to the `offset`. The others, and masks, are beside it."""

    def __init__(self, offset, scales, fill, is_added):
        super().__init__()
        self.body, self.head = nn.Linear(32, 32), nn.Linear(32, 32)
        self.others = nn.ModuleList(nn.Linear(32, 32) for _ in scales)
        self.offset, self.scales, self.fill, self.is_added = offset, scales, fill, is_added
        self.register_buffer("is_hidden", torch.arange(32) >= 28)

    def forward(self, x):
        hidden = self.body(x).tanh()
        outputs = {f"other {n}": self.masked(head(hidden) * self.scales[n]) for n, head in enumerate(self.others)}
        scores = self.head(hidden)
        scores = (scores + self.offset) - self.offset
        return outputs | {"scores": self.masked(scores)}

    def masked(self, scores):
        if self.fill is None:
            return scores
        if self.is_added:
            return scores.float() + torch.zeros(32).masked_fill(self.is_hidden, self.fill)
        return scores.float().masked_fill(self.is_hidden, self.fill)


def errors_in_plain_torch(model, x):
    with torch.no_grad():
        exact = model(x)
        with torch.autocast("cpu", torch.bfloat16):
            half = model(x)
    kept = slice(None if model.fill is None else 28)
    return {name: ((half[name] - exact[name])[:, kept].norm() / exact[name][:, kept].norm()).item() for name in exact}


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 80))])
def test_all_features_agree_whatever_masks_and_outputs_are_added(seed):
    draw, is_broken = random.Random(seed), seed % 2 == 1
    torch.manual_seed(seed)
    scales = [draw.choice([1e-4, 1.0, 30.0]) for _ in range(draw.randrange(4))]
    model = Heads(draw.choice([32, 64, 200]) if is_broken else 0, scales, draw.choice(FILLS), draw.random() < 0.5)
    x = torch.randn(16, 32)
    errors = errors_in_plain_torch(model, x)
    assert [name for name, error in errors.items() if error > TOLERANCE] == ["scores"] * is_broken
    lines = {line_of(Heads.forward, "+ self.offset")} if is_broken else set()

    run = ax.capture(model, x, dtype="bfloat16", mode="no_grad")
    alarms = [finding for finding in run.diagnose() if finding.severity != "note"]
    assert {finding.line for finding in alarms} == lines

    fix = run.repair(tolerance=TOLERANCE)
    assert fix.ok and {site.line for site in fix.sites} == lines

    plan = run.what_if({"*": "fp8", "body": None, "head": None, **({"others": None} if scales else {})})
    assert plan.rel_error == pytest.approx(max(errors.values()), rel=1e-3)
    assert run.plan(["fp8"], TOLERANCE).ok != is_broken

    found = ax.compare(ax.capture(model, x, autocast=False, mode="no_grad"), run)
    assert found.verdict == ("differs" if is_broken else "rounding")
    assert {place.line for place in found.places} == lines
    assert found.rel_error == pytest.approx(max(errors.values()), rel=1e-3)
