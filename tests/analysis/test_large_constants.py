"""A constant beyond float16's range is harmless in a mask, and a fault anywhere else."""

import pytest
import torch

import ampexplore as ax

X = torch.linspace(-1, 1, 32).reshape(4, 8).half()
MASK = torch.ones(4, 8).tril().half()

FAULTS = {
    "scaled": ("overflow", lambda x, mask: x * 1e6),
    "scaled to -inf": ("overflow", lambda x, mask: x.abs() * -1e6),
    "scaled in place": ("overflow", lambda x, mask: x.clone().mul_(1e6)),
    "scaled by a tensor": ("overflow", lambda x, mask: x * torch.tensor(1e6)),
    "scaled and cast": ("overflow", lambda x, mask: (x.float() * 1e6).half()),
    "scaled counts": ("overflow", lambda x, mask: (mask * 3) * 1e6),
    "scaled ones": ("constant-out-of-range", lambda x, mask: torch.ones_like(x) * 1e6),
    "added": ("constant-out-of-range", lambda x, mask: x + 1e6),
    "subtracted": ("constant-out-of-range", lambda x, mask: x - 1e6),
}
MASKS = {
    "returned": lambda x, mask: (1 - mask) * -1e9,
    "added": lambda x, mask: x + (1 - mask) * -1e9,
    "subtracted": lambda x, mask: x - (1 - mask) * 1e9,
    "negative": lambda x, mask: x + (mask - 1) * 1e9,
    "two at once": lambda x, mask: x + ((1 - mask) + (1 - mask).triu(3)) * -1e9,
    "by a tensor": lambda x, mask: x + (1 - mask) * torch.tensor(-1e9),
    "cast": lambda x, mask: x + ((1 - mask.float()) * -1e9).half(),
    "cut from a full one": lambda x, mask: (torch.ones_like(x) * -1e9).triu(1),
    "selected": lambda x, mask: torch.where(mask > 0, x, x - 1e9),
}


def findings(step, rules):
    assert step(X, MASK).isinf().any()
    found = ax.capture(step, (X, MASK), dtype="float16", rules=rules, mode="no_grad").findings
    return [(finding.check, finding.severity) for finding in found]


@pytest.mark.parametrize("rules", ["cuda", "cpu"])
@pytest.mark.parametrize("name", FAULTS)
def test_a_constant_that_makes_inf_of_data_is_an_error(name, rules):
    check, step = FAULTS[name]
    assert findings(step, rules) == [(check, "error")]


@pytest.mark.parametrize("rules", ["cuda", "cpu"])
@pytest.mark.parametrize("name", MASKS)
def test_a_constant_in_a_mask_is_no_finding(name, rules):
    assert findings(MASKS[name], rules) == []
