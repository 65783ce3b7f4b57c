"""Each row has the dtype in which its work ran."""

import pytest
import torch
from drawn import Skip, check_aot, check_net, check_step, passes, random_net, walk
from hypothesis import assume, given, settings
from random_programs import DTYPES, PROGRAMS, inputs, written
from torch import nn

import ampexplore as ax

KINDS = ["convolutional", "transformer"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 20))])
def test_nets_in_every_phase(kind, seed):
    check_net(kind, seed, "cpu")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_nets_in_the_aot_stages(kind, seed):
    run = ax.capture(*random_net(kind, seed), dtype=("fp16", "bf16")[seed % 2], rules=("cuda", "cpu")[seed // 3])
    assert check_aot(run) == {"forward", "recompute", "backward"}


def total(results):
    return sum(result.float().sum() for result in results)


def trains(program, low):
    try:
        with torch.autocast("cpu", low):
            loss = total(program(*inputs(low)))
        loss.backward()
    except RuntimeError:
        return False
    return True


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(PROGRAMS, DTYPES)
def test_random_programs(lines, low):
    program, _ = written(lines, low)
    assume(trains(program, low))

    def step(*args):
        with torch.autocast("cpu", low):
            loss = total(program(*args))
        loss.backward()

    assert check_step(step, lambda: inputs(low)) == {"forward", "backward"}


@settings(max_examples=5, deadline=None, derandomize=True, database=None)
@given(PROGRAMS.filter(lambda lines: len(lines) > 3), DTYPES)
def test_random_programs_in_the_aot_stages(lines, low):
    program, _ = written([(form, a, b, False) for form, a, b, _ in lines], low)
    assume(trains(program, low))
    assert "forward" in check_aot(ax.capture(program, inputs(low), dtype=low))


@pytest.mark.parametrize("stage", ["eager", "aot_backward"])
def test_a_derivative_is_one_row_with_the_cast_on_its_way_out(stage):
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), Skip(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4)))
    run = ax.capture(model, torch.randn(2, 4, 4, 4), dtype="fp16", rules="cuda")
    rows = [row for row in walk(passes(run, stage)["backward"]) if row.label.startswith(("conv", "group"))]
    assert [(row.label, row.dtype, row.result, row.cast_before, row.cast_after) for row in rows] == [
        ("group_norm backward", "float32", "float16", None, "float16"),
        ("conv2d backward", "float16", "float32", None, "float32"),
        ("group_norm backward", "float32", "float16", None, "float16"),
        ("conv2d backward", "float16", None, None, None),
    ]
    assert "float16 → float32" in run.to_graphviz(stage, "2").source


def test_the_cast_of_a_shared_weights_gradient_is_no_derivative():
    shared = nn.Conv2d(4, 4, 1)
    rows = walk(passes(ax.capture(nn.Sequential(shared, nn.ReLU(), shared), torch.randn(1, 4, 2, 2)))["backward"])
    labels = [row.label for row in rows]
    assert labels.count("conv2d backward") == 2 and "cast of a gradient" in labels


def test_a_dummy_is_left_out_and_an_empty_batch_is_not():
    run = ax.capture(lambda x: (torch.empty(0), x.exp()), torch.ones(0, 4), mode="no_grad")
    assert [(row.label, row.quiet) for row in passes(run)["forward"]] == [("empty", True), ("exp", False)]


def test_a_result_of_another_dtype_is_shown_beside_it():
    def step(half, wide):
        return half.argmax(), half > wide, half.clone().add_(wide), half.sum(dtype=torch.float32)

    run = ax.capture(step, (torch.ones(4).half(), torch.ones(4)), mode="no_grad")
    assert [(row.label, row.dtype, row.result) for row in passes(run)["forward"]] == [
        ("argmax", "float16", "int64"),
        ("gt", "float32", "bool"),
        ("clone", "float16", None),
        ("add_", "float32", "float16"),
        ("sum", "float32", None),
    ]


@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.Adagrad, torch.optim.SGD])
def test_each_call_of_an_update_is_under_the_parameter_of_its_shape(make):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4), nn.Linear(4, 5))
    optimizer, scaler = make(model.parameters()), torch.amp.GradScaler("cpu", init_scale=2.0)
    with ax.record() as run:
        scaler.scale(model(torch.ones(2)).sum()).backward()
        scaler.step(optimizer)
    updates = [row for row in walk(passes(run)["optimizer"]) if row.kind == "parameter"]
    assert (updates[0].detail, updates[0].open) == ("×6", True)
    for update, (name, parameter) in zip(updates, model.named_parameters(), strict=True):
        shapes = {value.shape for call in update.children for node in call.nodes for value in node.outputs}
        assert (update.label, shapes - {()}) == (name, {tuple(parameter.shape)})


def test_a_step_is_drawn_after_gradients_were_written_through_an_alias():
    model = nn.Linear(2, 2)
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu", init_scale=2.0)
    with ax.record() as run:
        scaler.scale(model(torch.ones(2)).sum()).backward()
        model.weight.grad.data.clamp_(-1, 1)
        scaler.step(optimizer)
    assert [row.label for row in walk(passes(run)["optimizer"]) if row.kind == "parameter"] == ["weight", "bias"]


def test_the_gradients_of_weights_are_drawn_as_they_are_stored_in_the_aot_stage():
    run = ax.capture(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(4, 8), dtype="bf16", rules="cuda")
    rows = [row for rows in passes(run, "aot_backward").values() for row in walk(rows)]
    assert {side for row in rows for side in row.sides if side[0] == "grads"} == {("grads", "bfloat16", "float32")}
