"""What a step leaves in `.grad`, returned integers and returned objects, in a comparison. Figures are plain torch's."""

import copy

import pytest
import torch
from helpers import line_of
from torch import nn

import ampexplore as ax


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))


def steps(make, *options):
    """A capture for each option, each on its own copy of one model."""
    model, x = mlp(), torch.randn(8, 16)
    return [ax.capture(make(copy.deepcopy(model), option), x, autocast=False) for option in options]


def loss_of(model, x, in_half=True):
    with torch.autocast("cpu", torch.bfloat16, enabled=in_half):
        return model(x).float().square().sum()


def test_a_step_that_clips_differs_at_that_line(compare):
    norms = []

    def make(model, clips):
        def step(x):
            (loss := loss_of(model, x)).backward()
            if clips:
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 5.0))  # clips
            return loss

        return step

    found = compare(*steps(make, False, True))
    assert (found.cause, [(place.side, place.line) for place in found.places]) == (
        "logic",
        [("b", line_of(make, "# clips"))],
    )
    assert found.grad_error == pytest.approx(1 - 5 / norms[0].item(), rel=0.01)


def test_clearing_within_an_accumulation_differs():
    def make(model, clears):
        def step(x):
            for part in x.chunk(2):
                if clears:
                    model.zero_grad()  # too often
                (loss := loss_of(model, part)).backward()
            return loss

        return step

    found = ax.compare(*steps(make, False, True))
    assert (found.cause, found.places[0].line) == ("logic", line_of(make, "# too often")), found


@pytest.mark.parametrize("updates", [False, True])
def test_dividing_the_gradients_is_dividing_the_loss(updates):
    def make(model, is_late):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x):
            loss = loss_of(model, x)
            (loss if is_late else loss / 4).backward()
            for weight in model.parameters() if is_late else ():
                weight.grad.div_(4)
            if updates:
                optimizer.step()
                optimizer.zero_grad()
            return loss

        return step

    found = ax.compare(*steps(make, False, True))
    assert (found.verdict, found.grad_error, len(found.notes)) == ("identical", 0, 1), found


def training(model, option):
    when, in_half, by_hand = option
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if when != "last":
        loss_of(model, torch.linspace(-2, 2, 128).view(8, 16), in_half).backward()

    def step(x):
        if when == "first":
            optimizer.zero_grad()  # clears
        (loss := loss_of(model, x, in_half)).backward()
        if by_hand:
            for weight in model.parameters():
                weight.data.add_(weight.grad, alpha=-0.01)
        else:
            optimizer.step()
        if when == "last":
            optimizer.zero_grad(set_to_none=not by_hand)
        return loss

    return step


@pytest.mark.parametrize("in_half", [False, True])
def test_a_forgotten_zero_grad_differs_at_the_line_that_the_other_side_has(in_half):
    found = ax.compare(*steps(training, ("first", in_half, False), ("never", in_half, False)))
    assert (found.cause, [(place.side, place.line) for place in found.places]) == (
        "logic",
        [("a", line_of(training, "# clears"))],
    )


@pytest.mark.parametrize("by_hand", [False, True])
def test_gradients_may_be_cleared_first_or_last(by_hand):
    found = ax.compare(*steps(training, ("first", True, False), ("last", True, by_hand)))
    assert found.verdict == "identical", found
    assert by_hand or "Only side b ends with no `.grad`" in found.notes[-1]


def test_earlier_gradients_that_were_rounded_are_no_difference_in_logic():
    found = ax.compare(*steps(training, ("never", True, False), ("never", False, False)))
    assert found.verdict == "rounding", found


@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scale_is_no_difference(fused):
    def make(model, is_scaled):
        optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=fused)
        scaler = torch.amp.GradScaler("cpu", 64.0, enabled=is_scaled)
        loss_of(model, torch.ones(1, 16)).backward()

        def step(x):
            optimizer.zero_grad()
            scaler.scale(loss := loss_of(model, x)).backward()
            scaler.step(optimizer)
            scaler.update()
            return loss

        return step

    found = ax.compare(*steps(make, False, True))
    assert found.verdict == "identical", found


def test_a_weight_that_one_side_replaces_differs():
    def make(model, replaces):
        def step(x):
            y = model(x).detach()
            if replaces:
                model[0].weight = nn.Parameter(model[0].weight / 2)
            return y

        return step

    found = ax.compare(*steps(make, False, True))
    assert (found.verdict, found.table().query("gap > 0").name.tolist()) == ("differs", ["the change of 0.weight"])


def in_both_formats(fn, *args):
    return [ax.capture(fn, args, mode="no_grad", **how) for how in ({"dtype": torch.bfloat16}, {"autocast": False})]


def test_ids_that_pass_through_half_precision_differ_at_the_cast():
    model, ids = mlp(), torch.randint(30000, (64, 1))

    def packed(x, ids):
        y = model(x)
        wide = ids.to(y.dtype)  # rounds
        both = torch.cat([y, wide], 1)
        return both[:, :-1], both[:, -1].long()

    found = ax.compare(*in_both_formats(packed, torch.randn(64, 16), ids))
    assert (found.cause, found.places[0].line) == ("precision", line_of(packed, "# rounds")), found


def test_choices_differ_whatever_is_added_to_them():
    model = mlp()
    found = ax.compare(*in_both_formats(lambda x: (model(x) / 10 + 100).argmax(-1) + 32000, torch.randn(256, 16)))
    assert found.cause == "precision", found


def test_rounded_numbers_are_rounding_and_a_large_share_is_said_first():
    model = mlp()
    found = ax.compare(*in_both_formats(lambda x: (model(x).float() * 30000).short(), torch.randn(64, 16)))
    assert found.verdict == "rounding" and "only by rounding" not in found.notes[0], found
    assert "of the elements of the output differ" in found.notes[0]


def test_a_backend_that_shifts_ids_by_one_differs():
    model, x = mlp(), torch.randn(8, 16)

    def choose(x):
        return model(x), model(x).argmax(-1)

    def shifting(graph, _):
        return lambda *args: [y if y.is_floating_point() else y + 1 for y in graph(*args)]

    runs = [ax.capture(fn, x, mode="no_grad") for fn in (choose, torch.compile(choose, backend=shifting))]
    assert ax.compare(*runs).cause == "compiler"


class Cache:
    def __init__(self, keys):
        self.keys = keys


def test_the_verdict_names_a_returned_object_that_was_not_compared(compare):
    x = torch.randn(4, 8)
    found = compare(*(ax.capture(fn, x) for fn in (lambda x: (x + 1, Cache(x * 2)), lambda x: (x + 1, Cache(x * 3)))))
    assert "but the tensors inside output[1] (Cache) were not compared" in found.notes[0]
