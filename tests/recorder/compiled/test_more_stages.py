"""Compiled autograd, inductor, decomposition tables and dynamic shapes."""

import gc
import weakref

import pytest
import torch
from helpers import line_of, listing, load_case, one, rows
from models import build
from torch import nn
from torch._dynamo import compiled_autograd
from torch.amp import custom_bwd, custom_fwd

import ampexplore as ax

aten = torch.ops.aten
STAGES = ("compiled_autograd", "inductor")


class Gated(torch.autograd.Function):
    @staticmethod
    @custom_fwd(device_type="cpu")
    def forward(ctx, x, w, scale, breaks):
        y = x @ w
        ctx.save_for_backward(x, w, torch.ones_like(y))
        ctx.scale, ctx.breaks = scale, breaks
        return y

    @staticmethod
    @custom_bwd(device_type="cpu")
    def backward(ctx, gradient):
        x, w, gate = ctx.saved_tensors
        gate.mul_(ctx.scale)
        back = (gradient * gate).float().tanh() @ w.T
        if ctx.breaks:
            torch._dynamo.graph_break()
        return back, x.T @ gradient, None, None


class Net(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.fc, self.w, self.breaks = nn.Linear(4, 4), nn.Parameter(torch.randn(4, 4)), breaks

    def forward(self, x):
        h = self.fc(x)
        return (Gated.apply(h.sin(), self.w, 2.0, self.breaks) + h).exp().sum()


@pytest.mark.parametrize(("rules", "breaks"), [("cpu", False), ("cuda", False), ("cuda", True)])
def test_a_custom_function_under_compiled_autograd(rules, breaks):
    model = Net(breaks)
    run = ax.capture(model, torch.randn(2, 4), dtype="fp16", rules=rules, backward_in_autocast=True)
    table, eager = run.table("compiled_autograd"), run.table().set_index("id")
    assert (table.attrs["status"], set(table.phase), len(run.fx("compiled_autograd")) > 1) == (
        "ok",
        {"backward"},
        breaks,
    )
    inside = table[table.group == "Gated"]
    assert listing(inside, "call", "op", "out_dtypes", "reason") == (
        "mul_ aten.mul.Tensor float16 -\n"
        "mul aten.mul.Tensor float16 -\n"
        "float aten._to_copy.default float32 explicit\n"
        "tanh aten.tanh.default float32 -\n"
        "matmul aten._to_copy.default float16 autocast\n"
        "matmul aten._to_copy.default float16 autocast\n"
        "matmul aten.mm.default float16 -\n"
        "matmul aten.mm.default float16 -"
    )
    assert one(inside, call="mul_").line == line_of(Gated, "gate.mul_")
    assert set(eager.loc[inside.forward_id].op) == {"Gated.forward"}
    assert one(table, call="ExpBackward0", kind="op").out_dtypes == ("float32" if rules == "cuda" else "float16",)
    assert {row.module for row in rows(table, call="AddmmBackward0")} == {"fc"}
    assert not ax.diff(run, (run, "compiled_autograd"))
    assert all(parameter.grad is None for parameter in model.parameters())


def test_backward_that_the_code_calls_itself_and_one_that_crashes():
    model = nn.Linear(2, 2)

    def step(x):
        for _ in range(2):
            model(x).sin().sum().backward()

    run = ax.capture(step, torch.ones(2, 2))
    cosines = rows(run.table("compiled_autograd"), op="aten.cos.default")
    assert [row.forward_id for row in cosines] == [row.id for row in rows(run.table(), op="aten.sin.default")]
    assert model.weight.grad is None

    case = load_case("undecorated_function")
    run = ax.capture(*case.build(), **case.SETTINGS)
    with pytest.warns(UserWarning, match=f"undecorated_function.py:{line_of(case.Project, 'back = g')}"):
        assert run.table("compiled_autograd").attrs["status"] == "failed"
    assert not ax.diff(run, (run, "compiled_autograd"))

    run = ax.capture(lambda x: x.half().masked_fill(x > 0, -1e9), torch.ones(2, requires_grad=True))
    assert not ax.diff(run, (run, "compiled_autograd"))  # Its forward is the eager one.


@pytest.mark.parametrize("stage", STAGES)
def test_links_lead_to_the_same_line_and_module(stage):
    run = ax.capture(*build("conv_net"), dtype="bf16", rules="cuda")
    table, eager = run.table(stage), run.table().set_index("id")
    working = table[(table.kind == "op") & ~table.call.isin(["AccumulateGrad", "sum of gradients"])]
    linked = working[working.eager_id.notna()]
    assert len(linked) >= (0.85 if stage == "inductor" else 1) * len(working) > 8  # Inductor's passes add nodes.
    for row in linked.itertuples():
        assert (eager.loc[row.eager_id].line, eager.loc[row.eager_id].module) == (row.line, row.module), row
    derivative = one(table, op="aten.convolution_backward.default")
    forward = one(table if stage == "inductor" else run.table(), id=derivative.forward_id)
    assert (forward.op, forward.module, derivative.out_dtypes[0]) == (
        "aten.convolution.default",
        "features.0",
        "bfloat16",
    )
    assert not ax.diff(run, (run, stage))


@pytest.mark.parametrize("mode", ["train", "inference"])
def test_inductor_shows_its_upcasts_and_needs_no_compiler(mode):
    with torch._inductor.config.patch({"cpp.cxx": ("/no/such/compiler",)}):
        run = ax.capture(lambda x: (x @ x).softmax(-1), torch.randn(2, 2, requires_grad=True), mode=mode)
        table = run.table("inductor")
    assert listing(table[(table.call == "softmax") & (table.phase == "forward")], "op", "out_dtypes", "reason") == (
        "prims.convert_element_type.default float32 internal\n"
        "aten.amax.default float32 -\n"
        "aten.sub.Tensor float32 -\n"
        "aten.exp.default float32 -\n"
        "aten.sum.dim_IntList float32 -\n"
        "aten.div.Tensor float32 -\n"
        "prims.convert_element_type.default bfloat16 internal"
    )
    assert ("backward" in set(table.phase), "compiled_autograd" in run.stages) == (mode == "train",) * 2
    assert set(table[table.call == "softmax"].source_id) == {one(run.table("dynamo"), call="softmax").id}


def test_they_leave_no_trace_in_torchs_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    cache, model, x, compiles = torch._C._dynamo.compiled_autograd, Net(), torch.randn(2, 4), []

    def users_step():
        with torch.autocast("cpu"):
            loss = model(x)
        with compiled_autograd._enable(compiler, dynamic=False):
            loss.backward()
        model.zero_grad()

    def compiler(module):
        compiles.append(module)
        return module

    def capture():
        run = ax.capture(model, x)
        assert [len(run.fx(stage)) for stage in STAGES] == [1, 2]

    compiled_autograd.reset()
    capture()
    assert cache.is_cache_empty()
    users_step()
    capture()  # It is not served the user's graph, and the user keeps it.
    users_step()
    assert len(compiles) == 1
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []

    other = Net()
    weight = weakref.ref(other.w)
    run = ax.capture(other, x)
    for stage in STAGES:
        run.table(stage)
    del other, run
    gc.collect()
    assert weight() is None
    compiled_autograd.reset()


def test_fake_captures():
    run = ax.capture(nn.Linear(4, 4), torch.randn(2, 4), fake=True, rules="cuda")
    assert one(run.table("inductor"), op="aten.mm.default").out_dtypes == ("float16",)
    with pytest.warns(UserWarning, match="needs real tensors"):
        assert run.table("compiled_autograd").empty


def test_decomposition_tables_and_the_ops_that_a_backend_needs():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.SiLU(), nn.Linear(4, 4), nn.SiLU()), torch.randn(2, 4)
    ops = ax.capture(model, x).backend_ops()
    row = one(ops, op="aten.silu.default")
    assert (row.in_dtypes, row.out_dtypes, row.phases, row.calls) == (
        ("bfloat16",),
        ("bfloat16",),
        ("forward",),
        ("silu",),
    )
    assert ops[ops.op == "aten.silu.default"]["count"].tolist() == [2]
    casts = {(row.in_dtypes, row.out_dtypes) for row in rows(ops, op="aten._to_copy.default")}
    assert casts == {(("float32",), ("bfloat16",)), (("bfloat16",), ("float32",))}

    core = ax.capture(model, x, decompositions="core", rules="cuda")
    targets = {node.target for stage in ("aot_forward", "aot_backward") for node in core.fx(stage)[0].graph.nodes}
    assert all(torch.Tag.core in op.tags for op in targets if isinstance(op, torch._ops.OpOverload))
    assert {row.module for row in rows(core.table("aot_forward"), op="aten.sigmoid.default")} == {"1", "3"}
    assert not ax.diff(core, (core, "aot"))  # A decomposition's own upcast is no difference.

    own = ax.capture(model, x, mode="inference", decompositions={aten.silu.default: lambda x: x / (1 + (-x).exp())})
    assert one(own.backend_ops(), op="aten.exp.default").calls == ("silu",)


def test_dynamic_shapes(tmp_path):
    def fn(x, w, scale):
        return (x @ w).view(-1).sin() * scale

    run = ax.capture(fn, (torch.randn(5, 3), torch.randn(3, 3, requires_grad=True), 0.5), dynamic=True, rules="cuda")
    assert one(run.table("aot_forward"), op="aten.mul.Tensor").line == line_of(fn, "scale\n")
    for stage in ("dynamo", "aot_forward", "inductor"):
        row = one(run.table(stage), call="matmul", kind="op")
        assert [type(size) for size in row.out_shapes[0]] == [str, str]
        assert (row.out_dtypes, row.eager_id) == (
            ("float16",),
            one(run.table(), op="aten.mm.default", phase="forward").id,
        )
    assert not ax.diff(run, (run, "aot"))
    assert run.to_html(tmp_path / "report.html", ["aot_backward", "inductor"]).exists()


@pytest.mark.parametrize(
    ("options", "error", "said"),
    [
        ({"decompositions": "prims"}, ValueError, "must be 'core' or a mapping"),
        ({"decompositions": [aten.silu]}, TypeError, "get_decompositions"),
        ({"decompositions": {aten.silu: abs}}, TypeError, "Name an overload"),
        ({"decompositions": {"silu": abs}}, TypeError, "not an operator"),
        ({"decompositions": {aten.silu.default: None}}, TypeError, "must be callable"),
        ({"dynamic": "yes"}, TypeError, "True or False"),
    ],
)
def test_bad_options(options, error, said):
    with pytest.raises(error, match=said):
        ax.capture(torch.sin, torch.ones(1), **options)
