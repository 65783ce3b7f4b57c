"""The gradients and casts on the edges of backward."""

import pytest
import torch
import torch.nn.functional as F
from drawn import passes, walk
from helpers import line_of
from steps import mlp, recorded
from torch import nn

import ampexplore as ax


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_a_layers_backward_gives_the_gradient_that_autograd_hands_on(with_optimizer):
    model, expected = mlp(), []
    with torch.autocast("cpu", torch.float16):
        x = torch.ones(4, 8)
        for layer in model[:-1]:
            (x := layer(x)).register_hook(lambda gradient: expected.append(str(gradient.dtype)[6:]))
        model[-1](x).sum().backward()
    rows = [row for row in walk(passes(recorded(mlp(), with_optimizer=with_optimizer))["backward"]) if row.module]
    assert [row.result or row.dtype for row in rows] == [*expected, "float16"] == ["float16"] * 5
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
