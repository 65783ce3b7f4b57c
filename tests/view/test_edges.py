"""Each row has the dtype of the tensor on its outgoing edge."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import line_of
from steps import mlp, recorded, training_step
from torch import nn

import ampexplore as ax
from ampexplore.view.outline import outline


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Attend(nn.Module):
    def forward(self, x):
        scores = (x @ x.mT).softmax(-1)
        return scores @ x


class Gate(nn.Module):
    """Its last call is not the one that makes its result."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.ones(8))

    def forward(self, x):
        y = (x * self.gate).type_as(x)
        self.sign = y > 0
        return y


def random_model(seed):
    pick, tied = random.Random(seed), nn.Linear(8, 8)
    kinds = [lambda: nn.Linear(8, 8), lambda: tied, lambda: nn.LayerNorm(8), nn.GELU, Attend, Gate]
    kinds.append(lambda: Residual(*(pick.choice(kinds[:6])() for _ in range(2))))
    return nn.Sequential(nn.Linear(8, 8), *(pick.choice(kinds)() for _ in range(5)))


def passes(run, stage="eager"):
    return {one.name: one.rows for one in outline(run._captured.recording, run._captured.stage(stage))}


def walk(rows):
    for row in rows:
        yield row
        yield from walk(row.children)


def check_rows(run, stage="eager"):
    """The edges are worked out from the nodes alone. Gives how many rows had any."""
    by_id, checked = run._captured.recording.by_id, 0
    for name, rows in passes(run, stage).items():
        shown = [leaf for row in rows for leaf in row.leaves() if not leaf.quiet]
        home = {node.id: leaf for leaf in shown for node in leaf.nodes}
        edges = []
        for node, value in ((by_id[i], value) for i in home for value in by_id[i].inputs):
            maker = by_id.get(value.producer)
            while maker and maker.kind == "view" and maker.id not in home and maker.inputs:
                maker = by_id.get(maker.inputs[0].producer)
            if maker and maker.id in home and maker.id not in node.reused and node.kind != "view":
                edges.append((home[maker.id], home[node.id], value.dtype))
        for row in (row for row in walk(rows) if not row.quiet):
            inside = set(row.leaves())
            if leaving := {dtype for source, target, dtype in edges if source in inside and target not in inside}:
                assert row.dtype in leaving, (name, row.label, row.module)
                checked += 1
    return checked


@pytest.mark.parametrize("seed", range(6))
def test_in_captures_and_recorded_steps_with_and_without_an_optimizer(seed):
    model, x = random_model(seed), torch.randn(4, 8)
    dtype, rules = (torch.float16, torch.bfloat16)[seed % 2], ("cpu", "cuda")[seed // 3]
    step = training_step(model, dtype, torch.optim.SGD(model.parameters(), momentum=0.9))
    runs = [ax.capture(model, x, dtype=dtype, rules=rules), ax.capture(step, x, autocast=False, rules=rules)]
    runs += [recorded(model, dtype, with_optimizer, rules=rules) for with_optimizer in (False, True)]
    assert all(check_rows(run) >= 10 for run in runs)
    if seed == 0:
        assert check_rows(runs[0], "aot_forward") and check_rows(runs[0], "aot_backward")


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_a_layers_backward_has_the_dtype_of_the_gradient_that_autograd_hands_on(with_optimizer):
    model, expected = mlp(), []
    with torch.autocast("cpu", torch.float16):
        x = torch.ones(4, 8)
        for layer in model[:-1]:
            (x := layer(x)).register_hook(lambda gradient: expected.append(str(gradient.dtype)[6:]))
        model[-1](x).sum().backward()
    rows = [row for row in walk(passes(recorded(mlp(), with_optimizer=with_optimizer))["backward"]) if row.module]
    assert [row.dtype for row in rows] == [*expected, "float16"] == ["float16"] * 5
    ops = ["mm", "threshold_backward", "mm", "native_layer_norm_backward", "mm"]
    assert [row.main.short_op for row in rows] == ops
    assert ("grads", "float16", "float32") in rows[-1].sides


def test_a_tied_weights_gradient_is_not_what_its_layer_passes_on():
    tied = nn.Linear(8, 8)

    def twice(x):
        with torch.autocast("cpu", torch.float16, cache_enabled=False):
            return tied(tied(x.half() * 2).relu()).sum()

    rows = walk(passes(ax.capture(twice, torch.ones(4, 8, requires_grad=True), autocast=False))["backward"])
    assert [(row.dtype, row.main.short_op) for row in rows if any(n.short_op == "mm" for n in row.nodes)] == [
        ("float16", "mm")
    ] * 2


def test_autograds_cast_names_its_tensor_even_among_operands_of_one_shape():
    def step(first, second):
        soft = first.softmax(-1)
        return (soft @ second).sum() + F.relu(first.half() * second).sum()

    run = ax.capture(step, tuple(torch.ones(4, 4, requires_grad=True) for _ in "12"), dtype="fp16", rules="cuda")
    table = run.table()
    said = {
        why.split(" for ")[1].removesuffix(", the dtype of that tensor.")
        for why in table[table.reason == "autograd"].why
    }
    soft, half = (f"test_edges.py:{line_of(step, text)}" for text in ("softmax", "half"))
    assert said >= {
        "second from float16 to float32",
        "first from float16 to float32",
        f"the result of softmax at {soft} from float16 to float32",
        f"the result of half at {half} from float32 to float16",
    }


def test_the_optimizer_is_four_closed_groups():
    rows = passes(recorded(mlp()))["optimizer"]
    assert [(row.label, row.open) for row in rows] == [
        (name, False) for name in ("unscale", "clip", "AdamW.step", "update")
    ]
    assert "AdamW.step" in recorded(mlp()).to_graphviz().source
