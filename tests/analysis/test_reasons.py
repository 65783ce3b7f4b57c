"""Every change of dtype has its reason."""

import pytest
import torch
import torch.nn.functional as F
from helpers import COMPILED, one, rows
from models import build, slow_but
from torch import nn

import ampexplore as ax


def half(*shape):
    return torch.randn(shape).bfloat16()


def full(*shape):
    return torch.randn(shape)


@pytest.mark.parametrize("stage", ["eager", "dynamo", "aot_inference"])
@pytest.mark.parametrize(
    ("fn", "args", "reason", "words"),
    [
        (
            lambda a, b: a @ b,
            (full(2, 2), half(2, 2)),
            "autocast",
            "matmul is on CPU autocast's lower-precision list",
        ),
        (
            lambda a, b: F.mse_loss(a, b),
            (half(2), full(2)),
            "autocast",
            "mse_loss is on CPU autocast's float32 list",
        ),
        (lambda a, b: torch.cat([a, b]), (half(2), full(2)), "autocast", "promote-to-widest list"),
        (lambda a, b: torch.einsum("ij,jk", a, b), (full(2, 2), half(2, 2)), "autocast", "bmm is on"),
        (lambda a: a.float(), (half(2),), "explicit", "float converts a from bfloat16"),
        (lambda a, b: a.type_as(b), (full(2), half(2)), "explicit", "asks for bfloat16"),
        (lambda a: a.sum(dtype=torch.float32), (half(2),), "explicit", "asks for float32"),
        (lambda a: a.softmax(-1, dtype=torch.float32), (half(2),), "explicit", "asks for float32"),
        (lambda a, bias: a + bias, (half(2), full(2)), "promotion", "operand 2 (bias) is float32"),
        (lambda a, b: torch.where(a > 0, a, b), (half(2), full(2)), "promotion", "operand 3 (b) is float32"),
        (lambda a, b: a * b, (half(2), full()), "promotion", "no dimensions does not widen bfloat16"),
        (lambda a, b: a * b, (half(2), full(2).half()), "promotion", "neither holds the other"),
        (lambda steps, a: steps * a, (torch.arange(2), half(2)), "promotion", "promotes int64 to bfloat16"),
        (lambda a, w: F.layer_norm(a, (2,), w), (half(3, 2), full(2)), "internal", "layer_norm"),
    ],
)
def test_reason_and_sentence(fn, args, reason, words, stage):
    table = ax.capture(fn, args, dtype="bf16", mode="no_grad").table(stage)
    explained = [row for row in table.itertuples() if row.reason and row.out_dtypes != ("bool",)]
    assert {row.reason for row in explained} == {reason}
    assert words in explained[0].why


def test_no_change_no_reason():
    def unchanged(table, ids, mask):
        return F.embedding(ids, table).float().masked_fill(mask, 0).max(-1).values * 2

    run = ax.capture(unchanged, (full(4, 2), torch.tensor([1, 3]), torch.tensor([True, False])), mode="no_grad")
    for stage in ("eager", "dynamo", "aot_inference"):
        assert set(run.table(stage).reason) == {None}


@pytest.mark.parametrize("stage", ["eager", "aot_forward"])
def test_an_ops_own_upcasts_are_not_autocasts(stage):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.5)

    args = full(1, 1, 2, 4).requires_grad_(), half(1, 1, 2, 4), half(1, 1, 2, 4)
    casts = rows(ax.capture(attend, args).table(stage), kind="cast", phase="forward")
    assert [row.reason for row in casts][:4] == ["autocast", "internal", "internal", "internal"]
    assert (casts[-1].reason, casts[-1].out_dtypes) == ("internal", ("bfloat16",))


@pytest.mark.parametrize("stage", ["eager", "aot_backward"])
def test_the_engine_casts_a_gradient_to_its_inputs_dtype(stage):
    run = ax.capture(lambda a, b: (a * b).sum(), (half(2).requires_grad_(), full(2)))
    cast = one(run.table(stage), phase="backward", kind="cast")
    assert (cast.reason, cast.in_dtypes, cast.out_dtypes) == ("autograd", ("float32",), ("bfloat16",))


def test_a_cached_weight_cast_shows_as_reused():
    layer = nn.Linear(2, 2, bias=False)
    table = ax.capture(lambda x: layer(layer(x)), half(2, 2), mode="no_grad").table()
    cast = one(table, reason="autocast")
    (reuser,) = [row for row in table.itertuples() if row.reused]
    assert reuser.reused == (cast.id,)
    assert "reuses its cached bfloat16 cast of weight" in reuser.why

    layer.requires_grad_(False)
    table = ax.capture(lambda x: layer(layer(x)), half(2, 2), mode="no_grad").table()
    assert len(rows(table, reason="autocast")) == 2
    assert set(table.reused) == {()}


@pytest.mark.parametrize("name", slow_but("vit", "conv_net"))
def test_every_change_in_a_model_is_explained(name):
    run = ax.capture(*build(name), dtype="bf16")
    for stage in ("eager", *COMPILED):
        for row in run.table(stage).itertuples():
            before, after = ({d for d in side if "float" in d} for side in (row.in_dtypes, row.out_dtypes))
            if before and after and row.kind != "cast":
                assert bool(row.reason) == (len(before | after) > 1) or "int64" in row.in_dtypes, row
            elif row.kind == "cast" and after:
                assert bool(row.reason) == (row.in_dtypes[-1] != row.out_dtypes[0]), row
