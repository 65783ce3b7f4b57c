"""Trees of single calls, checked against plain torch: its dispatcher, its tables and a real compiler backend."""

import gc
import linecache
import subprocess
import sys
import weakref
from pathlib import Path

import models
import pytest
import torch
import torch.nn.functional as F
from helpers import PlainLog, dtypes_in, line_of, one, rows
from lab import reopen_with_a_new_kernel, running_notebook
from pages import visit
from torch import nn
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table

import ampexplore as ax
from ampexplore.api.decomposition import decompose_all
from ampexplore.model.decomposition import BORROWED, NO_COMPILER
from ampexplore.view.decomposition import payload

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def rand(*shape, dtype=FP32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def ops(table, level, phase="forward"):
    return [row.op for row in rows(table, level=level, phase=phase) if row.op != "aten.detach.default"]


def backend_gets(fn, args, mode, table=None):
    """The ops and dtypes of the forward graph that torch.compile hands to an AOTAutograd backend."""
    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        return graph.forward

    torch._dynamo.reset()
    compiled = torch.compile(lambda *a: fn(*a), backend=aot_autograd(fw_compiler=keep, decompositions=table))
    with torch.inference_mode(mode == "inference"), torch.set_grad_enabled(mode == "train"), torch.autocast("cpu"):
        compiled(*args)
    nodes = [node for node in graphs[0].graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    return [(str(n.target), dtypes_in(n.meta["val"])) for n in nodes if n.target.__name__ != "detach.default"]


@pytest.fixture
def library():
    with torch.library._scoped_library("decomposed", "FRAGMENT") as scoped:
        yield scoped


def test_the_aten_level_is_what_plain_torch_runs_forward_and_backward():
    args = rand(2, 4, 8), rand(8, 8), rand(8)
    table = ax.decompose(F.linear, args).table()
    seed = torch.ones(2, 4, 8, dtype=BF16)
    with PlainLog() as log:
        with torch.autocast("cpu"):
            result = F.linear(*args)
        torch.autograd.grad(result, args, seed)
    assert [(row.op, row.out_dtypes) for row in rows(table, level="aten")] == log.ops
    call = one(table, level="call")
    assert (call.op, call.in_dtypes, call.out_dtypes) == ("linear", ("float32",) * 3, ("bfloat16",))
    assert "lower-precision list" in call.why
    assert [row.mark for row in rows(table, level="aten", kind="cast")] == ["autocast"] * 3 + ["autograd"] * 3
    assert list(table.columns[:6]) == ["level", "op", "parent", "in_dtypes", "out_dtypes", "why"]
    parents = table.level[table.parent.dropna()].tolist()
    assert parents == ["call" if level == "aten" else "aten" for level in table.level[1:]]
    assert table.why.str.len().min() > 0


def test_instance_norm_says_why_a_backend_never_sees_it():
    tree = ax.decompose(F.instance_norm, rand(2, 4, 8, dtype=BF16), mode="inference")
    table = tree.table()
    assert "aten.instance_norm splits: it has a CompositeImplicitAutograd kernel" in one(table, level="call").why
    norm = one(table, level="aten", op="aten.native_batch_norm.default")
    assert norm.via == ("instance_norm", "batch_norm", "_batch_norm_impl_index")
    assert "it has a CPU kernel" in norm.why
    assert one(tree.registrations(), op="aten.instance_norm.default", key="CompositeImplicitAutograd")
    assert one(tree.registrations(), op="aten.native_batch_norm.default", key="Autograd", tracing_only=True)
    text = " ".join(repr(tree).split())
    assert "AOTAutograd, every mode: view:bf16 › _native_batch_norm_legit › view" in text
    assert "a kernel in the Python dispatcher replaces aten.native_batch_norm" in text


def test_a_backend_kernel_keeps_a_composite_op_whole():
    aten = torch.library.Library("aten", "IMPL")
    try:
        aten.impl("instance_norm", lambda x, *_: x.clone(), "CPU")
        tree = ax.decompose(F.instance_norm, torch.randn(2, 4, 8), mode="inference")
    finally:
        aten._destroy()
    call = one(tree.table(), level="call")
    assert "stays whole: it has a CPU kernel, which eager prefers" in call.why
    assert call.source.startswith("test_decomposition.py:")
    assert one(tree.modes(), tracer="eager", mode="inference").ops == ("aten.instance_norm.default",)


CALLS = {
    "instance_norm": lambda: (F.instance_norm, (rand(2, 4, 8, dtype=BF16),)),
    "softmax": lambda: (F.softmax, (rand(4, 8, dtype=BF16), -1)),
    "silu": lambda: (F.silu, (rand(4, dtype=FP16),)),
    "mse_loss": lambda: (F.mse_loss, (rand(4, dtype=BF16), rand(4))),
    "layer_norm": lambda: (F.layer_norm, (rand(4, 8, dtype=BF16), (8,), rand(8), rand(8))),
    "linear": lambda: (F.linear, (rand(4, 8), rand(8, 8), rand(8))),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("level", ["core", "inductor"])
def test_a_level_is_what_a_backend_with_that_table_gets(name, level):
    fn, args = CALLS[name]()
    table = ax.decompose(fn, args, mode="no_grad").table()
    shown = iter((row.op, row.out_dtypes) for row in rows(table, level=level))
    real = backend_gets(fn, args, "no_grad", core_aten_decompositions() if level == "core" else select_decomp_table())
    # A compiler drops what no result needs, such as a norm's statistics; the tree keeps it.
    assert real and all(step in shown for step in real)


@pytest.mark.parametrize("mode", ["train", "no_grad", "inference"])
def test_modes_are_what_torch_compile_gives_a_backend(library, mode):
    library.define("project(Tensor x, Tensor w) -> Tensor")
    library.impl("project", lambda x, w: (x @ w).relu(), "CompositeImplicitAutograd")
    for fn, args in [CALLS["instance_norm"](), (torch.ops.decomposed.project, (rand(3, 3), rand(3, 3)))]:
        route = one(ax.decompose(fn, args).modes(), tracer="aot", mode=mode)
        assert list(zip(route.ops, route.out_dtypes, strict=True)) == backend_gets(fn, args, mode)


def test_modes_follow_preserve_and_override():
    x, op = rand(2, 4, 8), torch.ops.aten.instance_norm
    with ax.preserve(op):
        run = ax.capture(F.instance_norm, x)
    with ax.override(op, lambda x, *_: x * 2, device="cpu"):
        replaced = ax.decompose(F.instance_norm, x)
    for tree, expected, said in (
        (run.decompose("e0"), "aten.instance_norm.default", "Under ampexplore.preserve(aten.instance_norm)"),
        (replaced, "aten.mul.Tensor", "traces your function in place of aten.instance_norm"),
    ):
        assert {route.ops for route in rows(tree.modes(), tracer="aot")} == {(expected,)}
        assert said in " ".join(repr(tree).split())


def test_a_preserved_op_is_not_said_to_be_replaced():
    with ax.preserve(torch.ops.aten.silu):
        table = ax.decompose(F.silu, torch.ones(2)).table()
    assert not table.why.str.contains("replaces").any()
    assert "prims.exp.default" in ops(table, "prims")


def test_modes_show_where_training_takes_another_path():
    args = torch.randn(4, 3, 5).transpose(0, 1), rand(5, 2)
    modes = ax.decompose(torch.matmul, args).modes()
    for mode in ("train", "no_grad"):
        with torch.set_grad_enabled(mode == "train"), torch.autocast("cpu"), PlainLog() as log:
            torch.matmul(*args)
        assert list(one(modes, tracer="eager", mode=mode).ops) == [op for op, _ in log.ops]
    assert len(set(modes[modes.tracer == "eager"].ops)) > 1


def test_upcasts_are_marked_for_what_they_are():
    gelu = ax.decompose(F.gelu, rand(4, dtype=FP16), dtype="float16")
    prims = rows(gelu.table(), level="prims", phase="forward")
    assert [(row.mark, row.out_dtypes) for row in prims if row.mark] == [
        ("hidden upcast", ("float32",)),
        ("rounded", ("float16",)),
    ]
    assert repr(gelu).startswith("gelu takes and returns fp16, with an fp32 step hidden")
    add = ax.decompose(torch.add, (rand(4, dtype=BF16), rand(4))).table()
    assert one(add, level="prims", phase="forward", kind="cast").mark == "promotion"
    assert set(ax.decompose(F.gelu, rand(4)).table().mark) == {None}


def test_an_upcast_inside_a_composite_op_is_marked_among_what_ran():
    table = ax.decompose(F.rms_norm, (rand(2, 8, dtype=BF16), (8,)), mode="no_grad").table()
    assert [row.mark for row in rows(table, level="aten", kind="cast")] == ["hidden upcast", "rounded"]


def test_a_level_says_where_it_returns_other_dtypes_than_the_kernel():
    x, weight = torch.randn(4, 8, dtype=BF16), torch.ones(8)
    table = ax.decompose(F.layer_norm, (x, (8,), weight, weight)).table()
    kernel = dtypes_in(torch.native_layer_norm(x, (8,), weight, weight, 1e-5))
    assert one(table, level="aten").returns == kernel != one(table, level="core").returns
    assert f"where the kernel returned {', '.join(kernel)}" in one(table, level="core").why


def test_matrix_kernels_stay_opaque():
    table = ax.decompose(F.linear, (rand(4, 8), rand(8, 8), rand(8)), mode="no_grad").table()
    assert "matrix kernel" in one(table, level="prims", op="aten.addmm.default").why


def test_the_source_of_a_rule_is_its_line_in_torch():
    table = ax.decompose(F.mse_loss, (rand(4), rand(4)), mode="no_grad").table()
    file, line = rows(table, level="core")[0].source.split(":")
    path = str(Path(torch.__file__).parent.parent / file)
    assert "def mse_loss(" in "".join(linecache.getlines(path)[int(line) - 1 : int(line) + 5])


def test_an_in_place_op_is_shown_in_its_functional_form():
    x = torch.ones(3, dtype=BF16)
    table = ax.decompose(torch.Tensor.add_, (x, torch.ones(3))).table()
    assert [(row.op, row.out_dtypes) for row in rows(table, level="core")] == [
        ("aten.add.Tensor", ("float32",)),
        ("aten._to_copy.default", ("bfloat16",)),
    ]
    assert x.tolist() == [1, 1, 1]


def test_cuda_rules_apply_in_every_mode():
    x = rand(4, 8, dtype=FP16)
    on_cpu, on_cuda = (ax.decompose(F.softmax, (x, -1), dtype="fp16", rules=rules) for rules in ("cpu", "cuda"))
    assert {dtypes[-1] for dtypes in on_cpu.modes().out_dtypes} == {("float16",)}
    assert {dtypes[-1] for dtypes in on_cuda.modes().out_dtypes} == {("float32",)}
    assert "CUDA autocast's float32 list" in one(on_cuda.table(), level="call").why
    assert not rows(on_cuda.registrations(), op="aten.softmax.int", key="AutocastCPU")


@torch.library.custom_op("decomposed::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return (x.float() / 2).to(x.dtype)


halve.register_autograd(lambda ctx, gradient: gradient * 0.5)


def test_a_custom_op_stays_whole_and_shows_its_body():
    tree = ax.decompose(halve, rand(3, dtype=BF16))
    table = tree.table()
    assert ops(table, "aten") == [
        "decomposed.halve.default",
        "aten._to_copy.default",
        "aten.div.Tensor",
        "aten._to_copy.default",
    ]
    assert rows(table, level="aten")[1].mark == "hidden upcast"
    assert ops(table, "core") == ops(table, "prims") == ["decomposed.halve.default"]
    assert ops(table, "aten", "backward") == ["aten.mul.Tensor"]
    assert one(table, level="call").source == f"test_decomposition.py:{line_of(halve._init_fn, '@torch.library')}"
    assert all("no fake kernel" in error for error in tree.modes().error)


def test_a_custom_ops_own_autocast_rule_is_a_part_of_its_tree(library):
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
    torch.library.register_autocast("decomposed::twice", "cpu", FP32, lib=library)
    table = ax.decompose(torch.ops.decomposed.twice, torch.ones(2, dtype=BF16)).table()
    call = one(table, level="call")
    assert (call.in_dtypes, call.out_dtypes) == (("bfloat16",), ("float32",))
    assert rows(table, level="aten")[0].mark == "autocast"


class Square(torch.autograd.Function):
    runs = 0

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=FP32)
    def forward(ctx, x):
        Square.runs += 1
        ctx.save_for_backward(x)
        return x.pow(2)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, gradient):
        return torch.addcmul(gradient, gradient, ctx.saved_tensors[0])


def test_an_autograd_function_shows_its_casts_and_its_own_backward():
    before = Square.runs
    table = ax.decompose(Square, rand(3, dtype=BF16)).table()
    assert Square.runs == before + 1
    assert "autograd Function" in one(table, level="call").why
    assert [(row.op, row.phase, row.mark, row.out_dtypes) for row in rows(table, level="aten")] == [
        ("aten._to_copy.default", "forward", "custom_fwd", ("float32",)),
        ("aten.pow.Tensor_Scalar", "forward", None, ("float32",)),
        ("aten.addcmul.default", "backward", None, ("float32",)),
        ("aten._to_copy.default", "backward", "autograd", ("bfloat16",)),
    ]


def test_a_module_has_a_tree_for_each_call():
    table = ax.decompose(nn.Sequential(nn.Linear(4, 4), nn.GELU()), torch.randn(2, 4)).table()
    assert [row.op for row in rows(table, level="call")] == ["linear", "gelu"]


def test_calls_that_fail_or_do_nothing():
    with pytest.raises(TypeError, match="weight"):
        ax.decompose(F.linear, rand(3))
    with pytest.raises(ValueError, match="mode="):
        ax.decompose(F.relu, rand(3), mode="eval")
    assert "inconsistent tensor size" in repr(ax.decompose(torch.dot, (rand(3), rand(4))))
    assert "runs no op" in one(ax.decompose(F.dropout, (rand(3), 0.5, False)).table()).why
    assert "depends on the values" in ax.decompose(torch.nonzero, torch.ones(3)).modes().error[0]


@pytest.fixture(scope="module")
def conv_net():
    run = ax.capture(*models.build("conv_net"))
    for stage in run.stages:
        run.table(stage)
    return run


def test_backward_and_compiled_nodes_lead_to_their_forward_call(conv_net):
    for stage in ("eager", "dynamo", "aot_forward", "aot_backward", "aot_inference"):
        nodes = [row for row in conv_net.table(stage).itertuples() if "conv" in row.op]
        assert nodes, stage
        for node in nodes:
            table = conv_net.decompose(node.id).table()
            assert one(table, level="call").op == "conv2d"
            assert "aten.convolution_backward.default" in ops(table, "aten", "backward")


def test_every_node_of_every_stage_has_a_tree(conv_net):
    decompose_all(conv_net._captured)
    data = payload(conv_net._captured.recording)
    assert data["treeOf"].keys() == {id for stage in conv_net.stages for id in conv_net.table(stage).id}
    said = [text for tree in data["trees"] for text, _ in tree["whys"]]
    assert [text for text in said if "could not" in text or "not followed" in text] == []
    with pytest.raises(ValueError, match="No node has the id 'e9999'"):
        conv_net.decompose("e9999")


def test_a_capture_tells_which_of_an_ops_results_the_call_returns():
    x = rand(2, 8, dtype=BF16)
    run = ax.capture(nn.LayerNorm(8), x)
    call = one(run.decompose(one(run.table(), op="aten.native_layer_norm.default").id).table(), level="call")
    assert (call.in_dtypes, call.out_dtypes) == (("bfloat16", "float32", "float32"), dtypes_in(run.output))


def test_equal_calls_are_decomposed_once(library):
    traced = []
    library.define("same(Tensor x) -> Tensor")
    library.impl("same", lambda x: x.clone(), "CPU")
    torch.library.register_fake("decomposed::same", lambda x: traced.append(1) or torch.empty_like(x), lib=library)

    def work(times):
        traced.clear()
        run = ax.capture(lambda x: [torch.ops.decomposed.same(x) for _ in range(times)], torch.ones(2))
        decompose_all(run._captured)
        return len(traced), len(payload(run._captured.recording)["trees"])

    assert work(1) == work(20) and traced


def test_a_loop_over_indices_and_sizes_is_decomposed_once_and_says_so(library):
    traced = []
    library.define("grown(Tensor x) -> Tensor")
    library.impl("grown", lambda x: x.clone(), "CPU")
    torch.library.register_fake("decomposed::grown", lambda x: traced.append(1) or torch.empty_like(x), lib=library)

    def fill(out):
        for i in range(2, len(out)):
            out[i] = torch.ops.decomposed.grown(out[:i]).sum()

    def work(length):
        traced.clear()
        run = ax.capture(fill, torch.ones(length))
        decompose_all(run._captured)
        return len(traced), run

    (few, _), (many, run) = work(4), work(20)
    assert few == many > 0
    first, *_, last = (row.id for row in rows(run.table(), op="aten.sum.default"))
    data = payload(run._captured.recording)
    shared = [data["trees"][data["treeOf"][id]] for id in (first, last)]
    assert [BORROWED in tree["notes"] for tree in shared] == [False, True]
    assert shared[0]["routes"][-1]["error"] == NO_COMPILER
    own = run.decompose(last)
    assert "other sizes" not in repr(own) and set(own.modes().ops) == {("aten.sum.default",)}


def test_calls_that_differ_in_more_than_numbers_share_no_tree():
    run = ax.capture(lambda x: [F.gelu(x, approximate=how) for how in ("none", "tanh")], torch.ones(2))
    decompose_all(run._captured)
    exact, tanh = map(repr, run._captured.recording.decompositions.trees)
    assert "prims.erf" in exact and "prims.tanh" in tanh


def test_equal_scalars_of_different_types_are_not_equal_calls():
    run = ax.capture(lambda x: (x + 1, x + 1.0), torch.ones(2, dtype=torch.int32))
    decompose_all(run._captured)
    assert [tree.out_dtypes for tree in run._captured.recording.decompositions.trees] == [("int32",), ("float32",)]
    results = [rows(run.decompose(id).table(), level="prims")[-1].out_dtypes for id in run.table().id]
    assert results == [("int32",), ("float32",)]


def test_recorded_released_and_fake_captures_are_decomposed():
    layer, x = nn.Sequential(nn.Linear(4, 4), nn.GELU()), torch.randn(2, 4)
    with ax.record() as recorded, torch.autocast("cpu"):
        layer(x).sum().backward()
    released = ax.capture(layer, x)
    released.release()
    for run in (recorded, released, ax.capture(layer, x, fake=True)):
        tree = run.decompose(one(run.table(), op="aten.gelu_backward.default").id)
        assert "prims.erf.default" in ops(tree.table(), "prims")
        assert set(tree.modes().ops) == {("aten.gelu.default",)}


def test_a_saved_tree_is_shown_without_torch(tmp_path):
    run = ax.capture(lambda x: F.gelu(x).exp(), torch.ones(2, dtype=BF16))
    text = repr(run.decompose("e0"))
    path = run.save(tmp_path / "run.ampx")
    code = (
        "import sys, ampexplore as ax; tree = ax.load(sys.argv[1]).decompose('e0'); tree.table(); tree._repr_html_();"
        "assert 'torch' not in sys.modules; sys.stdout.buffer.write(repr(tree).encode())"
    )
    assert subprocess.run([sys.executable, "-c", code, path], capture_output=True, check=True).stdout.decode() == text


def test_decomposing_changes_nothing_and_holds_no_tensor():
    seen = []

    def step(x):
        hidden = F.dropout(x @ x, 0.5)
        seen.append(weakref.ref(hidden))
        return torch.cat([hidden, hidden])[:, torch.tensor([0])].softmax(0)

    run = ax.capture(step, rand(4, 4), rules="cuda")
    state, kernels = torch.get_rng_state(), torch._C._dispatch_dump_table("aten::softmax.int")
    with torch.inference_mode(), torch.autocast("cpu", FP16):
        decompose_all(run._captured)
        assert torch.is_inference_mode_enabled() and torch.get_autocast_dtype("cpu") is FP16
    gc.collect()
    assert torch.equal(state, torch.get_rng_state())
    assert kernels == torch._C._dispatch_dump_table("aten::softmax.int")
    assert [ref() for ref in seen] == [None]
    assert [
        route["error"]
        for tree in payload(run._captured.recording)["trees"]
        for route in tree["routes"]
        if route["error"] and route["error"] != NO_COMPILER
    ] == []


def test_a_call_that_ran_under_a_transform_says_that_its_replay_differs():
    run = ax.capture(torch.vmap(torch.sum), torch.ones(2, 3))
    assert "takes another path" in " ".join(repr(run.decompose("e0")).split())
    assert "takes another path" not in " ".join(repr(ax.decompose(torch.sum, torch.ones(2, 3))).split())


def test_a_compiled_node_with_no_eager_call_is_decomposed_alone():
    run = ax.capture(lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)), torch.ones(2))
    table = run.decompose(one(run.table("aot_inference"), op="aten.cos.default").id).table()
    assert ops(table, "prims") == ["prims.cos.default"]


def test_the_notebook_output_draws_the_tree_and_keeps_names_as_text(browser, tmp_path):
    name = "</script><img src=x onerror=alert(1)>"
    model = nn.Sequential()
    model.add_module(name, nn.Sequential(nn.Linear(4, 4), nn.GELU()))
    path = tmp_path / "tree.html"
    output = ax.decompose(model, torch.randn(2, 4), dtype="float16")._repr_html_()
    path.write_text(f'<meta charset="utf-8"><link rel="icon" href="data:,">{output}', encoding="utf-8")
    with visit(browser, path.as_uri()) as page:
        linear, gelu = page.locator(".dc-grid > tbody").all()
        assert name in linear.inner_text() and page.locator("img").count() == 0
        assert {"weight", "bias", "input", "addmm"} <= set(linear.inner_text().replace("aten.", "").split())
        assert "hidden upcast" in gelu.inner_text() and "rounded once" in gelu.inner_text()
        assert not page.locator("pre").is_visible()
        gelu.click()
        assert page.locator("h2").inner_text().startswith("gelu takes and returns fp16")
        before = page.locator(".dc-op").count()
        page.get_by_label("Show views").check()
        assert page.locator(".dc-op").count() > before


@pytest.mark.slow
def test_jupyterlab_draws_the_tree_and_keeps_it_when_the_kernel_is_gone(browser, tmp_path):
    cell = "import torch, ampexplore as ax\nax.decompose(torch.nn.functional.instance_norm, torch.randn(2, 4, 8))"
    with running_notebook(browser, tmp_path, cell) as page:
        box = page.locator(".dc-op", has_text="native_batch_norm")
        box.wait_for(timeout=180_000)
        reopen_with_a_new_kernel(page)
        box.wait_for()
        assert "CompositeImplicitAutograd kernel" in page.locator(".dc-view").inner_text()
