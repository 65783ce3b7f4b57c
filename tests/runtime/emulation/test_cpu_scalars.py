"""Under imitation, a tensor of no dimensions that would be on the CPU is a scalar, as it is to CUDA's kernels."""

import pytest
import torch
from torch import nn

import ampexplore as ax
from ampexplore.monitor.settings import following_rules

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="about machines with no GPU")

# The scalar is too large or too small for float16, and the result is not: the expression, `h`, `s` and the result.
KEPT_IN_FLOAT32 = {
    "mul": (lambda h, s: h * s, 2**-10, 2.0**17, 128),
    "mul from the left": (lambda h, s: s * h, 2**-10, 2.0**17, 128),
    "mul in place": (lambda h, s: h.clone().mul_(s), 2**15, 2.0**-30, 2**-15),
    "mul by an integer": (lambda h, s: s * h, 2**-10, 2**17, 128),
    "add": (lambda h, s: h + s, -(2**15), 2.0**16, 2**15),
    "sub": (lambda h, s: h - s, 2048, 2049.0, -1),
    "sub from the left": (lambda h, s: s - h, 2**15, 2.0**16, 2**15),
    "div": (lambda h, s: h / s, 2**10, 2.0**17, 2**-7),
    "foreach": (lambda h, s: torch._foreach_add([h], s, alpha=1)[0], -(2**15), 2.0**16, 2**15),
}
ON_THE_CPU = {
    "no device": lambda value, h: torch.tensor(value),
    "computed": lambda value, h: (torch.tensor([value]) * 1).sum(),
    "named": lambda value, h: torch.tensor(value, device="cpu"),
    "moved": lambda value, h: torch.tensor(value, device=h.device).cpu(),
}


def output(fn, *args, **settings):
    run = ax.capture(fn, args, **{"rules": "cuda", "dtype": "float16", "mode": "no_grad", **settings})
    assert run.exception is None, run.exception
    return run.output


@pytest.mark.parametrize("place", ON_THE_CPU)
def test_it_is_not_rounded(place):
    def results():
        found = {}
        for name, (expression, element, value, _) in KEPT_IN_FLOAT32.items():
            h = torch.full((3,), element, dtype=torch.float16, device="cuda")
            result = expression(h, ON_THE_CPU[place](value, h))
            found[name] = result.dtype, result[0].item()
        return found

    assert output(results) == {name: (torch.float16, case[-1]) for name, case in KEPT_IN_FLOAT32.items()}


@pytest.mark.parametrize("move", [lambda s: s.cuda(), lambda s: s.to("cuda") * 1, lambda s: nn.Parameter(s)])
def test_on_the_device_it_is_rounded(move):
    h = torch.full((3,), -(2.0**15), dtype=torch.float16)
    assert output(lambda h: h + move(torch.tensor(2.0**16)), h).isinf().all()


def test_autocast_does_not_promote_for_it():
    """`addcmul` runs in the widest dtype among its operands on the device."""
    h = torch.ones(3, dtype=torch.float16)
    results = output(lambda h: [h.addcmul(h, torch.tensor(2.0, device=place)) for place in (None, "cuda")], h)
    assert [result.dtype for result in results] == [torch.float16, torch.float32]


def test_a_numerator_is_rounded_and_two_scalars_are_promoted():
    h = torch.full((3,), 4.0, dtype=torch.float16)
    quotient, product = output(lambda h: (torch.tensor(2.0**17) / h, h[0] * torch.tensor(2.0**17)), h)
    assert quotient.isinf().all() and (product.dtype, product.item()) == (torch.float32, 2**19)


def test_no_overflow_is_reported_in_forward_or_backward():
    def scaled(x):
        return (torch.tensor(2.0**17) * x.half()).float().sum() * 2**-10

    run = ax.capture(scaled, torch.full((4,), 2.0**-10, requires_grad=True), rules="cuda", dtype="float16")
    assert run.output.item() == 4 * 128 * 2**-10 and not run.table().nonfinite.sum()
    assert [finding for finding in run.diagnose() if finding.severity != "note"] == []


def test_a_replay_keeps_on_the_cpu_what_was_there_before_the_step():
    """As under `ampexplore run --rules cuda`, where the imitation outlasts the step."""
    with following_rules("cuda"):
        model, scale, table = nn.Linear(4, 4).cuda(), torch.tensor(2.0**17), torch.full((4, 4), 300.0)
        x = torch.randn(2, 4, device="cuda")
        with ax.record(rules="cuda", replay=True) as run:
            with torch.autocast("cuda", torch.float16):
                loss = (scale * (model(x) / 64)).float().mean() / (table @ table).cuda().mean()
            loss.backward()
        assert loss.isfinite() and loss != 0
        assert run.accuracy().attrs["rel_error"] < 0.01
