"""Which of backward's tensors are gradients: those that derive from what it was started with, and no others."""

import itertools

import pytest
import torch
from helpers import line_of

import ampexplore as ax
from ampexplore.analysis.checks.facts import Facts


def started_by(way, forward, x, dy):
    """A step whose backward begins with the values of `dy`."""
    nameless = itertools.repeat(dy)
    steps = {
        "argument": lambda x, dy: forward(x).backward(dy),
        "nameless": lambda x, _: forward(x).backward(next(nameless)),
        "made by an op": lambda x, dy: forward(x).backward(dy * 1),
        "cast": lambda x, dy: forward(x).backward(dy.float().half()),
        "autograd.grad": lambda x, dy: torch.autograd.grad(forward(x), x, dy),
        "func.vjp": lambda x, dy: torch.func.vjp(forward, x.detach())[1](dy),
    }
    return ax.capture(steps[way], (x, dy.clone()), dtype="float16")


def blames_a_gradient(run, finding):
    return finding.nodes[0] in Facts(run._captured.recording).gradients


WAYS = ["argument", "nameless", "made by an op", "cast", "autograd.grad", "func.vjp"]


@pytest.mark.parametrize("way", WAYS)
def test_an_overflow_downstream_of_the_seed_is_a_gradients(way):
    x, dy = torch.full((4,), 0.01).half().requires_grad_(), torch.full((4,), 300.0).half()
    run = started_by(way, lambda x: x * 400, x, dy)
    (finding,) = [finding for finding in run.findings if finding.check == "overflow"]
    assert blames_a_gradient(run, finding) and "120,000" in finding.message


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        ctx.factor = torch.eye(4)
        return a @ ctx.factor

    @staticmethod
    def backward(ctx, gradient):
        with torch.autocast("cpu", enabled=False):
            return gradient.t() @ ctx.factor


@pytest.mark.parametrize("way", WAYS[:-1])
def test_a_crash_calls_the_seed_a_gradient(way):
    run = started_by(way, Product.apply, torch.ones(4, 4, requires_grad=True), torch.ones(4, 4).half())
    assert "mm got float16 (gradient) and float32 (saved tensor)" in str(run)


@pytest.mark.parametrize("read_in_forward", [False, True])
def test_an_overflow_of_a_nameless_constant_is_not_put_down_to_the_loss_scale(read_in_forward):
    widths = itertools.repeat(torch.full((4,), 300.0).half())

    class Widen(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.width = next(widths)
            return x / ctx.width if read_in_forward else x.clone()

        @staticmethod
        def backward(ctx, gradient):
            area = ctx.width * ctx.width  # no scale helps
            return gradient * area

    x = torch.ones(4).half().requires_grad_()
    run = ax.capture(lambda x: Widen.apply(x).float().sum(), (x,), dtype="float16", loss_scale=1024)
    first = run.findings[0]
    assert (first.check, first.severity, first.line) == ("overflow", "error", line_of(Widen, "no scale helps"))
    assert not blames_a_gradient(run, first) and "90,000" in first.message


def test_a_result_that_is_its_own_seed_is_still_a_saved_tensor():
    def step(x):
        y = x.exp()
        y.backward(y)

    run = ax.capture(step, (torch.ones(4, requires_grad=True),))
    (exp,) = [node for node in run._captured.stage("eager").nodes if node.op == "aten.exp.default"]
    assert exp.outputs[0].role == ""
