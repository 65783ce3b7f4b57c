"""What `capture` accepts, what it gives back, and crashes as results."""

import contextlib
import dataclasses
import inspect
import re
import subprocess
import sys
import traceback
from collections import UserDict

import pytest
import torch
from expecttest import assert_expected_inline
from helpers import COMPILED, line_of, load_case, one, rows, same_bits
from torch import nn

import ampexplore as ax
from ampexplore.view import wording

X = torch.ones(2, 2)
COLUMNS = [
    "id",
    "inputs",
    "graph",
    "phase",
    "op",
    "call",
    "module",
    "file",
    "line",
    "in_dtypes",
    "out_dtypes",
    "out_shapes",
    "device",
    "autocast",
    "reason",
    "forward_id",
    "source_id",
    "max_abs",
    "nonfinite",
    "why",
    "kind",
    "group",
    "name",
    "fx_node",
    "eager_id",
    "reused",
    "error",
    "may_differ",
    "math_mode",
    "compute_dtype",
]


def test_import_loads_neither_torch_nor_pandas():
    code = "import sys, ampexplore; assert not {'torch', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_stage_has_the_same_columns_and_ids_are_unique():
    run = ax.capture(nn.Linear(2, 2), X)
    tables = [run.table(stage) for stage in run.stages]
    assert all(list(table.columns) == COLUMNS for table in tables)
    ids = [node for table in tables for node in table.id]
    assert len(ids) == len(set(ids))


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [
        *((s, torch.bfloat16) for s in (None, torch.bfloat16, "bfloat16", "BF16", "torch.BFloat16", " bf16 ")),
        *((s, torch.float16) for s in (torch.half, "Float16", "fp16", "half", "torch.half")),
    ],
)
def test_spellings_of_a_dtype(spelling, dtype):
    assert ax.capture(torch.mm, (X, X), dtype=spelling).output.dtype is dtype


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dtype": "fp8"}, ValueError, "'float16'.*'bfloat16'"),
        ({"dtype": torch.float32}, ValueError, "autocast=False"),
        ({"mode": "eval"}, ValueError, "'train', 'no_grad', 'inference'"),
        ({"rules": "tpu"}, ValueError, "'cpu', 'cuda', 'xpu', 'mps'"),
        ({"loss": 3}, TypeError, "function from the output"),
        ({"loss_scale": 0}, ValueError, "positive number"),
        ({"autocast": "no"}, TypeError, "True or False"),
        ({"args": {"x": X}}, TypeError, "kwargs="),
        ({"kwargs": [X]}, TypeError, "mapping"),
        ({"fn": X}, TypeError, r"capture\(model, \(x,\)\)"),
        ({"fn": nn.Linear}, TypeError, "instance"),
        ({"args": X.to("meta")}, ValueError, "fake=True"),
    ],
)
def test_a_mistake_raises_before_anything_runs(options, error, words):
    calls = []
    with pytest.raises(error, match=words):
        ax.capture(**{"fn": calls.append, "args": (X,), **options})
    assert calls == []


def test_a_wrong_stage_lists_the_choices():
    run = ax.capture(torch.sin, X, mode="no_grad")
    for method in (run.table, run.fx, run.graph, run.flow, run.to_graphviz, run.notes):
        with pytest.raises(ValueError, match=r"no stage 'aot'\. Choose 'eager', 'dynamo', 'aot_inference'"):
            method("aot")
    with pytest.raises(ValueError, match="needs mode='train'"):
        run.table("aot_backward")
    with pytest.raises(ValueError, match="no FX graph"):
        run.fx("eager")


def test_captures_do_not_nest():
    assert "cannot nest" in str(ax.capture(lambda: ax.capture(torch.sin, X)).exception)


@pytest.mark.parametrize("fn", [torch.mm, torch.ops.aten.mm, torch.ops.aten.mm.default, torch.Tensor.mm])
def test_an_operator(fn):
    run = ax.capture(fn, (X.clone().requires_grad_(), X))
    for stage in ("eager", "dynamo", "aot_forward"):
        assert one(run.table(stage), call="mm", kind="op").out_dtypes == ("bfloat16",)


def test_pytrees_mappings_and_a_detached_output():
    @dataclasses.dataclass
    class Result:
        logits: torch.Tensor

    weight = X.clone().requires_grad_()
    run = ax.capture(lambda batch, w: Result(batch["x"][0] @ w), ({"x": [X]},), UserDict(w=weight))
    assert not run.output.logits.requires_grad
    assert "batch['x'][0]" in " ".join(run.table().why.dropna())
    assert "backward" in set(run.table().phase)


def gradient_under(fn, **options):
    seen, x = [], torch.tensor([1.0, 2.0], requires_grad=True)
    x.register_hook(seen.append)
    return ax.capture(fn, x, **options), seen


def test_where_backward_starts():
    assert gradient_under(lambda x: (x * 3).sum())[1][0].tolist() == [3, 3]
    assert gradient_under(lambda x: {"logits": x, "loss": (x * x).sum()})[1][0].tolist() == [2, 4]
    assert gradient_under(lambda x: x * 3, loss=lambda y: y[0], loss_scale=8)[1][0].tolist() == [24, 0]
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    assert gradient_under(lambda x: x.sum(), loss_scale=scaler)[1][0].tolist() == [4, 4]
    assert len(gradient_under(lambda x: (x.sum().backward(), x.sum())[1])[1]) == 1
    assert gradient_under(lambda x: x.sum(), mode="no_grad")[1] == []


def test_a_made_up_loss_survives_softmax_and_is_marked():
    (run, first), (_, second) = (gradient_under(lambda x: x.softmax(0)) for _ in range(2))
    assert first[0].abs().min() > 1e-3
    assert same_bits(first[0], second[0])
    assert run._captured.recording.made_up_loss


def test_a_loss_that_is_no_scalar_is_a_mistake():
    with pytest.raises(ValueError, match=r"returned a tensor of shape \(2,\)"):
        gradient_under(lambda x: x, loss=lambda y: y)


def test_nothing_needs_a_gradient():
    run = ax.capture(torch.sin, X)
    assert set(run.table().phase) == {"forward"} and run._captured.recording.stages["eager"].notes
    assert run.table("aot_backward").attrs["status"] == "empty"


def test_mode_wins_over_the_state_around_the_call_and_leaves_training_alone():
    model = nn.Linear(2, 2).eval()
    with torch.no_grad():
        assert "backward" in set(ax.capture(model, X).table().phase)
    assert not model.training


@pytest.mark.parametrize(("inside", "dtype"), [(False, "float32"), (True, "bfloat16")])
def test_backward_in_autocast(inside, dtype):
    def island(x):
        with torch.autocast("cpu", enabled=False):
            return (x @ X).sum()

    table = ax.capture(island, X.clone().requires_grad_(), backward_in_autocast=inside).table()
    assert one(table, op="aten.mm.default", phase="backward").out_dtypes == (dtype,)


def operand_names(run):
    """Those of the op that raised."""
    recording = run._captured.recording
    node = recording.by_id[recording.stages["eager"].failure.node_id]
    return [wording.operand_name(recording, node, value) for value in node.inputs]


def test_a_crash_in_backward_marks_the_op():
    case = load_case("undecorated_function")
    run = ax.capture(*case.build(), **case.SETTINGS)
    last = run.table().iloc[-1]
    assert (last.op, last.phase, last.in_dtypes) == ("aten.mm.default", "backward", ("float16", "float32"))
    assert last.line == line_of(case.Project, "g @ w.T")
    assert last.error == f"RuntimeError: {run.exception}"
    assert run.output.dtype is torch.float16
    failure = run._captured.recording.stages["eager"].failure
    assert (failure.kind, failure.phase, failure.node_id, failure.site.line) == (
        "RuntimeError",
        "backward",
        last.id,
        last.line,
    )
    assert operand_names(run) == ["gradient", "saved tensor w"]
    assert [frame.name for frame in traceback.extract_tb(run.exception.__traceback__)][-1] == "backward"


def test_a_call_that_is_refused_before_any_op_gets_a_node():
    last = ax.capture(lambda x: torch.nn.functional.conv2d(x.sin(), x), X).table().iloc[-1]
    assert (last.call, last.error is None) == ("conv2d", False)
    assert len(last.in_dtypes) == 2


def test_an_error_of_plain_python_has_a_line_and_blames_no_op():
    def fn(x):
        with contextlib.suppress(RuntimeError):
            x @ torch.ones(3)
        return x.sin(), {}["missing"]

    run = ax.capture(fn, X)
    assert isinstance(run.exception, KeyError)
    failure = run._captured.recording.stages["eager"].failure
    assert (failure.kind, failure.phase, failure.site) == ("KeyError", "forward", (__file__, line_of(fn, "missing")))
    assert rows(run.table(), op="aten.sin.default", error=None)


# Programs of every kind, whose code the compiler can trace, and which raise only on a marked line.
TRACEABLE = """
    attention_scores_overflow autocast_other_device backward_inside_region bce_banned_cuda causal_attention
    chunked_head_gradient clamp_below_one clip_before_unscale clip_norm_squared compensated_update
    compiled_backward_overflow compiled_remainder_vanishes correct_function cuda_decorators_cpu_autocast
    custom_fwd_on_backward encoder_fast_path_dtype expert_index_put float64_input frozen_weights_recast graph_mean_pool
    graph_scatter_reduce handmade_checkpoint harmless_function injected_gradient_unscaled instance_norm_inference
    island_without_upcast large_loss_backward_overflow lstm_no_kernel mask_fill_constant matmul_out_argument
    no_grad_then_grad no_loss_scaling norm_then_index_add_cuda normalize_zero_vector positional_device
    reference_weight_swap rms_sum_of_squares rmsnorm_upcast rotary_float_undone router_probability_ties
    running_loss_total scaler_with_half_params selective_checkpoint_cache separate_bias_promotes split_remainder
    timestep_cast two_optimizers_accumulate undecorated_function weight_decay_lost
    """.split()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TRACEABLE)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_case_is_captured_in_every_stage(name, compiled, tmp_path):
    case = load_case(name)
    run = ax.capture(*case.build(), **case.SETTINGS)
    stages = [stage for stage in run.stages if stage == "eager" or (compiled and stage in COMPILED)]
    for stage in stages:
        status = run.table(stage).attrs["status"]
        # Dynamo leaves out code that calls backward itself.
        has_nothing = status in ("skipped", "empty") and ".backward()" in inspect.getsource(case)
        assert status == "ok" or has_nothing or run.exception or name == "lstm_no_kernel", run.notes(stage)
    run.to_html(tmp_path / "report.html", stages)
    if failure := run._captured.recording.stages["eager"].failure:
        assert run._captured.recording.code(failure.site).endswith("# culprit")


def test_the_summary():
    def scale(x, w, gain):
        return ((x @ w) * gain).sum()

    run = ax.capture(scale, (torch.ones(2, 2), torch.ones(2, 2, requires_grad=True), torch.ones(2)))
    assert_expected_inline(
        re.sub(r"\nNot captured until you ask for them: dynamo, .*", "", str(run)).replace(
            f":{line_of(scale, 'return')}", ":L"
        ),
        """\
scale: bfloat16 autocast, CPU rules, train

eager: 13 ops (5 forward, 8 backward)
  results: 7 float32, 6 bfloat16
  precision changes: 2 autocast, 2 autograd, 1 promotion
  Saved for backward, beyond the weights: 8 B of bfloat16, 8 B of float32

Where precision changes in forward:
  promotion  bf16 -> fp32  mul     test_capture.py:L
  autocast   fp32 -> bf16  matmul  test_capture.py:L

These are the CPU's cast lists, which differ from a GPU's. rules='cuda' imitates CUDA's.""",
    )


def test_without_a_region_of_ours_the_dtype_is_that_of_the_codes_own():
    step = torch.autocast("cpu", torch.float16)(torch.mm)
    run = ax.capture(step, (X, X), autocast=False)
    assert run._captured.recording.settings.dtype == run._captured.program.settings.dtype == "float16"


def test_the_gradient_that_starts_backward_is_no_saved_tensor():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(b)
            return a @ b

        @staticmethod
        def backward(ctx, gradient):
            return gradient @ ctx.saved_tensors[0], None

    run = ax.capture(Product, (X.clone().requires_grad_(), X), dtype="fp16")
    assert operand_names(run) == ["gradient", "saved tensor b"]
