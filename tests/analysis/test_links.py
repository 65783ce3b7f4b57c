"""Backward to forward, AOT to dynamo, and compiled nodes to eager calls."""

import re

import pytest
import torch
from helpers import COMPILED, line_of, one, rows
from models import MODELS, build
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampexplore as ax

NO_FORWARD_OP = ("AccumulateGrad", "sum of gradients", "backward")


def plain(name):
    return re.sub(r"Backward\d*$|_", "", name).lower()


@pytest.fixture(
    scope="module",
    params=[name if name in ("gpt2", "conv_net") else pytest.param(name, marks=pytest.mark.slow) for name in MODELS],
)
def run(request):
    return ax.capture(*build(request.param), dtype="bf16")


def test_eager_derivatives_link_to_the_op_that_torch_named_them_after(run):
    table = run.table().set_index("id")
    derivatives = table[(table.phase == "backward") & ~table.call.isin(NO_FORWARD_OP)]
    assert len(derivatives) > 15
    for row in derivatives.itertuples():
        forward = table.loc[row.forward_id]
        assert forward.phase == "forward"
        assert plain(forward.op.split(".")[1]).removesuffix("forward") == plain(row.call), row
    assert set(table[table.call.isin(NO_FORWARD_OP)].forward_id) == {None}


@pytest.mark.parametrize("name", MODELS)
def test_each_instance_is_the_right_one(name):
    """Plain autograd tells which module's weight each gradient belongs to."""
    model, args, kwargs = build(name)
    table = ax.capture(model, args, kwargs, dtype="bf16").table().set_index("id")
    checked = 0
    for row in table[table.call == "AccumulateGrad"].itertuples():
        maker = table.loc[row.inputs[0]]
        if maker.forward_id:
            users = {n.rpartition(".")[0] for n, p in model.named_parameters(remove_duplicate=False)
                     if p is model.get_parameter(row.name.removesuffix(".grad"))}  # fmt: skip
            assert table.loc[maker.forward_id].module in users
            checked += 1
    assert checked >= 6


def test_aot_derivatives_link_to_the_same_ops_as_eager_ones(run):
    eager, forward = (run.table(stage).set_index("id") for stage in ("eager", "aot_forward"))
    backward = run.table("aot_backward")
    derivatives = backward[(backward.kind != "placeholder") & (backward.call != "sum of gradients")]
    assert set(backward[backward.call == "sum of gradients"].forward_id) <= {None}
    compared = 0
    for row in derivatives.itertuples():
        source = forward.loc[row.forward_id]
        assert (source.module, source.line) == (row.module, row.line)
        twin = eager.loc[row.eager_id] if row.eager_id else None
        if twin is not None and twin.op == row.op and row.kind == "op" and row.phase == "backward":
            expected = eager.loc[twin.forward_id]
            assert (expected.module, expected.line, expected.out_dtypes[0]) == (
                row.module,
                row.line,
                source.out_dtypes[0],
            )
            compared += 1
    assert compared >= 8
    for derivative, op in [
        ("mm", "mm"),
        ("native_layer_norm_b", "native_layer_norm"),
        ("convolution_b", "convolution"),
    ]:
        for row in derivatives[derivatives.op.str.startswith(f"aten.{derivative}")].itertuples():
            assert op in forward.loc[row.forward_id].op


@pytest.mark.parametrize("stage", COMPILED)
def test_compiled_nodes_link_to_the_same_line_and_module(run, stage):
    eager, dynamo = (run.table(name).set_index("id") for name in ("eager", "dynamo"))
    table = run.table(stage)
    # Eager runs no op for a dropout of 0.
    working = table[(table.kind == "op") & (table.call != "sum of gradients")]
    working = working[~working.call.str.startswith("dropout") | working.eager_id.notna()]
    # Under compile, transformers builds masks and empty caches on lines where eager runs nothing.
    lines = set(zip(eager.file, eager.line, strict=True))
    working = working[[place in lines for place in zip(working.file, working.line, strict=True)]]
    assert len(working) > 0.8 * (table.kind == "op").sum() - (table.call == "sum of gradients").sum()
    for row in working.itertuples():
        source = (eager if stage == "dynamo" else dynamo).loc[row.source_id]
        assert (source.file, source.line, source.module) == (row.file, row.line, row.module), row
        twin = eager.loc[row.eager_id]
        assert (twin.line, twin.module) == (row.line, row.module), row


def test_two_calls_on_one_line_keep_their_order():
    def fn(a, b):
        return a.float().float() @ a + b @ b

    run = ax.capture(fn, (torch.randn(2, 2).bfloat16(), torch.randn(2, 2)), mode="no_grad")
    eager = run.table()
    dynamo = run.table("dynamo")
    assert [r.source_id for r in rows(dynamo, call="matmul")] == [r.id for r in rows(eager, op="aten.mm.default")]
    assert [r.source_id for r in rows(dynamo, call="float")] == [one(eager, call="float").id, None]


def test_in_place_ops_and_views():
    def fn(x):
        y = x.sin()
        early = y[1]
        y[0].mul_(x[0])
        y.pow_(2)
        return early.exp().sum() + y.sum()

    table = ax.capture(fn, torch.randn(2, 3, requires_grad=True)).table().set_index("id")

    def forward_ops(call):
        return {table.loc[row.forward_id].op for row in rows(table, call=call)}

    assert forward_ops("CopySlices") == {"aten.mul_.Tensor"}
    assert forward_ops("PowBackward0") == {"aten.pow_.Scalar"}
    assert forward_ops("ExpBackward0") == {"aten.exp.default"}
    assert {row.line for row in rows(table, call="AsStridedBackward0")} == {line_of(fn, "early = ")}


def test_vmap():
    def fn(x, w):
        return torch.vmap(lambda row: (row @ w).tanh())(x).sum()

    table = ax.capture(fn, (torch.randn(3, 2), torch.randn(2, 2, requires_grad=True))).table()
    assert one(table, op="aten.tanh_backward.default").forward_id == one(table, op="aten.tanh.default").id


def test_double_backward():
    def penalty(x):
        (slope,) = torch.autograd.grad(x.sin().sum(), x, create_graph=True)
        return slope.square().sum()

    table = ax.capture(penalty, torch.randn(3, requires_grad=True)).table()
    cosine = one(table, op="aten.cos.default")
    assert (cosine.phase, cosine.forward_id) == (
        "backward",
        one(table, op="aten.sin.default", phase="forward").id,
    )
    assert {row.forward_id for row in rows(table, call="CosBackward0")} == {cosine.id}


class Looped(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.fc, self.reentrant = nn.Linear(4, 4), reentrant

    def block(self, h):
        return self.fc(h.sin()).tanh()

    def forward(self, h):
        for _ in range(2):
            h = checkpoint(self.block, h, use_reentrant=self.reentrant)
        return h.sum()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_recomputation(reentrant):
    table = ax.capture(Looped(reentrant), torch.randn(2, 4, requires_grad=True)).table()
    for op, module in (("aten.sin.default", ""), ("aten.addmm.default", "fc")):
        again, first = rows(table, op=op, phase="recompute"), rows(table, op=op, phase="forward")
        assert [row.forward_id for row in again] == [row.id for row in reversed(first)]
        assert {(row.module, row.line, row.autocast) for row in again} == {
            (module, line_of(Looped, "tanh"), "bfloat16")
        }
    tanh = rows(table, op="aten.tanh.default", phase="forward")
    derivatives = rows(table, op="aten.tanh_backward.default")
    assert [(row.phase, row.forward_id) for row in derivatives] == [("backward", row.id) for row in reversed(tanh)]


def test_aot_recomputation():
    run = ax.capture(Looped(reentrant=False), torch.randn(2, 4, requires_grad=True))
    again = rows(run.table("aot_backward"), op="aten.sin.default")
    first = rows(run.table("aot_forward"), op="aten.sin.default")
    assert [(row.phase, row.forward_id) for row in again] == [("recompute", row.id) for row in reversed(first)]


def test_code_from_exec_has_its_lines():
    names = {}
    exec("def fn(x):\n    y = x.sin()\n    return y.cos()", names)
    table = ax.capture(names["fn"], torch.ones(2), mode="no_grad").table("aot_inference")
    assert [(row.file, row.line) for row in rows(table, kind="op")] == [("<string>", 2), ("<string>", 3)]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("last", [nn.Identity, nn.GELU])
def test_a_recomputed_layer_stays_in_its_own_block(reentrant, last):
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), last()) for _ in range(3))

    def forward(x):
        for block in blocks:
            x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=reentrant)
        return x

    table = ax.capture(forward, torch.randn(4, 8, requires_grad=True), dtype="float16", rules="cuda").table()
    layers = table.query("phase == 'recompute' and call == 'linear'").module.drop_duplicates()
    assert list(layers) == [f"{block}.{layer}" for block in (2, 1, 0) for layer in (0, 2)]
