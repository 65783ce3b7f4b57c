"""Another device's cast lists on CPU tensors."""

import os
import subprocess
import sys
import textwrap

import autocast_lists
import models
import pytest
import torch
from helpers import all_same_bits, load_case, one, rows
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import ampexplore as ax
from ampexplore.model.recording import Settings
from ampexplore.runtime.autocast import imitation
from ampexplore.runtime.autocast.kernels import AutocastKernels

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
ONLY_IN_CUDNN = ["cudnn_convolution", "cudnn_convolution_transpose"]


def capture(fn, *args, **settings):
    run = ax.capture(fn, args, **{"rules": "cuda"} | settings)
    if run.exception:
        raise run.exception
    return run


def dtypes(result):
    return {leaf.dtype if isinstance(leaf, torch.Tensor) else torch.bool for leaf in tree_leaves(result)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("half", [F16, BF16])
def test_torchs_own_list_gives_cudas_dtypes_in_eager_and_aot(half):
    entries, right, wrong = list(autocast_lists.entries(half)), [], []
    for entry in entries:
        name, function, args, kwargs, dtype = entry
        run = ax.capture(function, args, kwargs, dtype=half, rules="cuda", mode="no_grad")
        right.append(entry) if not run.exception and dtypes(run.output) == {dtype} else wrong.append(name)
    refusals = [ax.capture(fn, args, dtype=half, rules="cuda") for fn, args in autocast_lists.banned()]
    for run in refusals:
        assert all("unsafe to autocast" in run.notes(stage)[0] for stage in ("eager", "dynamo"))
    assert wrong == ONLY_IN_CUDNN and len(right) + len(refusals) >= (119 if torch.__version__ >= "2.13" else 118)

    # `equal` returns a Python bool, so no graph holds it.
    traced = [entry for entry in right if entry[0] != "equal"]
    run = capture(lambda: [fn(*args, **kwargs) for _, fn, args, kwargs, _ in traced], dtype=half, mode="no_grad")
    (graph,) = run.fx("aot_inference")
    results = [node.meta["val"].dtype for node in graph.graph.output_node().args[0]]
    assert results == [entry[-1] for entry, output in zip(traced, run.output, strict=True) for _ in tree_leaves(output)]


@pytest.mark.parametrize("rules", ["cuda", "xpu", "mps"])
def test_forward_dtypes_are_those_of_torchs_kernels_for_the_device(rules):
    calls = [F.softplus, torch.exp, torch.sum, torch.tanh, torch.prod, torch.trace, lambda x: x.softmax(0)]
    calls += [lambda x: F.layer_norm(x, (4,)), lambda x: x.float() @ x, lambda x: torch.addcmul(x, x, x.float())]
    with FakeTensorMode(), torch.inference_mode():
        x = torch.empty(4, 4, dtype=F16, device=rules)
        torch.set_autocast_enabled(rules, True)
        expected = [call(x).dtype for call in calls]
    run = capture(lambda x: [call(x) for call in calls], torch.ones(4, 4, dtype=F16), rules=rules)
    assert [result.dtype for result in run.output] == expected


@pytest.mark.parametrize("name", ["gpt2", "t5", "conv_net"])
def test_imitating_the_cpus_own_lists_is_bit_equal(name):
    model, args, kwargs = models.build(name)

    def step():
        torch.manual_seed(1)
        with torch.autocast("cpu", BF16):
            output = model(*args, **kwargs)
        loss = getattr(output, "loss", output)
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    real = step()
    kernels = AutocastKernels(Settings("bfloat16", "train", "cpu", "cpu"))
    kernels._imitation, ran = imitation.Imitation("cpu"), []
    stock_run = kernels._imitation.run
    kernels._imitation.run = lambda op, *rest: ran.append(op) or stock_run(op, *rest)
    with kernels.installed():
        assert all_same_bits(step(), real) and ran


@pytest.mark.parametrize(
    ("name", "message"), [("bce_banned_cuda", "unsafe to autocast"), ("norm_then_index_add_cuda", "same scalar type")]
)
def test_what_fails_on_cuda_fails_here_and_its_fix_runs(name, message):
    case = load_case(name)
    assert message in str(ax.capture(*case.build(), **case.SETTINGS).exception)
    assert ax.capture(*case.build(), dtype="float16").exception is None
    assert ax.capture(*case.build(fixed=True), **case.SETTINGS).exception is None


def test_a_plain_compile_afterwards_gives_stock_dtypes():
    def fn(x):
        return (x @ x).softmax(-1)

    x = torch.randn(4, 4, requires_grad=True)
    assert one(capture(fn, x, dtype=BF16).table("aot_forward"), op="aten._softmax.default").out_dtypes == ("float32",)
    with torch.autocast("cpu"):
        assert torch.compile(fn, backend="aot_eager")(x).dtype is BF16


@pytest.mark.slow  # Only inductor uses the caches on disk.
def test_a_plain_compile_afterwards_gives_stock_dtypes_here_and_in_the_next_process(tmp_path):
    script = tmp_path / "compile.py"
    script.write_text(
        textwrap.dedent("""
        import sys, torch, ampexplore as ax
        def fn(x):
            return (x @ x).softmax(-1)
        x = torch.randn(4, 4, requires_grad=True)
        if sys.argv[1:]:
            run = ax.capture(fn, x, dtype="bf16", rules="cuda")
            tables = [run.table(stage) for stage in run.stages]
            print(run.fx("aot_forward")[0].graph.output_node().args[0][0].meta["val"].dtype)
        with torch.autocast("cpu"):
            print(torch.compile(fn)(x).dtype)
        """)
    )
    env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}

    def printed(*arguments):
        command = [sys.executable, script, *arguments]
        return subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout.split()

    assert printed("capture") == ["torch.float32", "torch.bfloat16"]
    assert printed() == ["torch.bfloat16"]


def test_decompose_follows_the_rules():
    x = torch.ones(2, 4, dtype=F16)
    cuda, cpu = (ax.decompose(torch.exp, x, dtype=F16, rules=rules).table() for rules in ("cuda", "cpu"))
    assert (cuda.out_dtypes[0], cpu.out_dtypes[0]) == (("float32",), ("float16",))


def test_matmuls_and_convolutions_accumulate_in_float32():
    ones = torch.ones(1, 4096)
    run = capture(lambda x: (x @ x.T, x[0].dot(x[0].half()), F.conv1d(x[None], x[None])), ones)
    assert [result.item() for result in run.output] == [4096] * 3  # A float16 total stops at 2,048.


def test_a_half_kernel_that_only_cuda_has_runs():
    x = torch.randn(1, 1, 2, 2, 2, requires_grad=True)
    run = capture(lambda x: F.avg_pool3d(x.half(), 2), x)
    assert torch.equal(run.output, F.avg_pool3d(x.half().float(), 2).half())


def test_a_weight_is_cast_once_in_a_region():
    layer = nn.Linear(4, 4, bias=False)
    table = capture(lambda x: layer(layer(x)), torch.ones(2, 4, dtype=F16)).table()
    cast = one(table, reason="autocast")
    assert [row.reused for row in rows(table, op="aten.t.default", phase="forward")] == [(), (cast.id,)]


@pytest.fixture
def library():
    with torch.library._scoped_library("imitated", "FRAGMENT") as library:

        def define(name):
            library.define(f"{name}(Tensor x) -> Tensor")
            library.impl(name, lambda x: x * 2, "CompositeExplicitAutograd")
            return getattr(torch.ops.imitated, name).default

        yield library, define


def test_register_autocast_for_cuda_applies_in_every_stage(library):
    lib, define = library
    narrow, wide, for_cpu, odd = map(define, ("narrow", "wide", "for_cpu", "odd"))
    torch.library.register_autocast(narrow, "cuda", BF16, lib=lib)
    torch.library.register_autocast(wide, "cuda", F32, lib=lib)
    torch.library.register_autocast(for_cpu, "cpu", BF16, lib=lib)
    lib.impl("odd", lambda x: x.relu(), "AutocastCUDA")
    listed = ax.policy("cuda").set_index("op")
    assert listed.loc["imitated.narrow.default"].tolist() == ["own_rule", "bfloat16"]
    assert listed.loc["imitated.wide.default"].tolist() == ["float32", "float32"]

    run = capture(lambda x: (narrow(x), wide(x.half())), torch.ones(2), mode="no_grad")
    assert [result.dtype for result in run.output] == [BF16, F32] and len(run.notes()) == 1
    for stage in ("eager", "aot_inference"):
        assert [row.out_dtypes for row in rows(run.table(stage), reason="autocast")] == [("bfloat16",), ("float32",)]
    with torch.autocast("cpu"):
        assert narrow(torch.ones(2)).dtype is F32

    notes = capture(lambda x: (for_cpu(x), odd(x)), torch.ones(2)).notes()
    assert [note.split()[0] for note in notes if "did not run under" in note] == ["imitated.for_cpu", "imitated.odd"]


def test_policy_lists_each_device():
    cuda, cpu = (ax.policy(rules).set_index("op").policy for rules in ("CUDA", "cpu"))
    ops = ["linear.default", "layer_norm.default", "softmax.int", "addcmul.default", "binary_cross_entropy.default"]
    assert [cuda[f"aten.{op}"] for op in ops] == [
        *("lower_precision", "float32", "float32_set_dtype", "promote", "banned")
    ]
    assert "aten.layer_norm.default" not in cpu and cpu["aten.binary_cross_entropy.default"] == "float32"
    with pytest.raises(ValueError, match="'tpu' is not known"):
        ax.policy("tpu")


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_rnns_run_in_float16_as_under_cudnn(kind):
    layer, x = kind(4, 4, num_layers=2), torch.randn(3, 2, 4)
    run = capture(layer, x, dtype=BF16)
    assert dtypes(run.output) == {F16}
    torch.testing.assert_close(run.output[0].float(), layer(x)[0], atol=5e-3, rtol=0)
    assert {"cuDNN" in row.may_differ for row in rows(run.table(), op="aten.mm.default")} == {True}


ATTENTIONS = {
    "causal": lambda: {"is_causal": True, "scale": 0.2},
    "bool mask": lambda: {"attn_mask": torch.tensor([[True] * 3 + [False] * 3] * 4 + [[False] * 6])},
    "learnt bias": lambda: {"attn_mask": torch.randn(1, 4, 5, 6, requires_grad=True)},
    "grouped": lambda: {"enable_gqa": True},
}


@pytest.mark.parametrize("form", ATTENTIONS)
def test_attention_with_dropout_is_one_op_with_the_values_of_torchs_own(form):
    options = ATTENTIONS[form]()
    heads = 2 if form == "grouped" else 4
    leaves = [torch.randn(2, *sizes, 8, requires_grad=True) for sizes in ((4, 5), (heads, 6), (heads, 6))]

    def step():
        output = F.scaled_dot_product_attention(*leaves, dropout_p=0.3, **options)
        learning = leaves + [t for t in options.values() if getattr(t, "requires_grad", False)]
        return output.float(), torch.autograd.grad(output.sin().sum(), learning), torch.rand(2)

    run = capture(step)
    torch.testing.assert_close(run.output, step(), atol=1e-2, rtol=1e-2)
    table = run.table()
    fused = table[table.op.str.contains("attention")]
    assert [row.out_dtypes[0] for row in fused.itertuples()] == ["float16"] * 2 and fused.may_differ.all()
    assert not table.op.str.contains("bmm|softmax").any()


def test_attention_with_dropout_saves_what_a_fused_kernel_does_in_both_stages():
    q, k, v = (torch.randn(1, 2, 64, 8, requires_grad=True) for _ in range(3))
    run = capture(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.1), q, k, v)
    for stage in ("eager", "aot_backward"):
        saved = run.saved_tensors(stage).groupby("dtype").bytes.sum()
        assert (saved["float16"], saved["float32"]) == (4 * q.numel() * 2, 2 * 64 * 4)
    assert not run.table("aot_backward").op.str.contains("bmm").any()


def test_unfused_attention_is_marked_and_left_out_of_saved_bytes():
    q = torch.randn(1, 2, 16, 8, dtype=BF16, requires_grad=True)
    run = capture(lambda q: F.scaled_dot_product_attention(q, q, q, dropout_p=0.1), q, autocast=False)
    assert {"fused kernel" in row.may_differ for row in rows(run.table(), op="aten.bmm.default")} == {True}
    assert run.saved_tensors().empty and any("left out" in note for note in run.notes())


def test_only_ops_whose_kernels_may_differ_are_marked_and_only_when_imitated():
    model, args, _ = models.build("conv_net")
    run = capture(model, *args)
    marked = run.table().dropna(subset="may_differ")
    assert {"aten.native_batch_norm.default", "aten.bernoulli_.float"} <= set(marked.op)
    assert not marked.op.str.contains("convolution|addmm|relu").any()
    assert "imitated" in repr(run) and "imitated" in " ".join(run.table("aot_forward").attrs["notes"])
    own = capture(model, *args, rules=None)
    assert own.table().may_differ.isna().all() and "rules='cuda'" in repr(own)


@pytest.mark.parametrize("mode", ["train", "inference"])
def test_a_product_with_a_large_matrix_is_rounded_once(mode):
    """Sums of small whole numbers are exact in float32, in any order. Backward splits the other two dimensions."""
    x, weight = (torch.randint(-8, 9, shape).float().requires_grad_() for shape in ((3, 128), (70_001, 128)))
    seed = torch.randint(-8, 9, (3, 70_001)).bfloat16()

    def step():
        y = torch.nn.functional.linear(x, weight)
        return (y, *torch.autograd.grad(y, (x, weight), seed)) if mode == "train" else (y,)

    run = ax.capture(step, dtype="bf16", rules="cuda", mode=mode)
    exact = (x @ weight.T, seed.float() @ weight, seed.float().T @ x)
    for found, wanted in zip(run.output, exact[: 3 if mode == "train" else 1], strict=True):
        assert torch.equal(found.float(), wanted.bfloat16().float())
