"""The eager stage: ops, places and values."""

import math
import threading

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from helpers import PlainLog, all_same_bits, line_of, listing, one, rows, same_bits
from models import MODELS, build
from torch import nn

import ampexplore as ax
from ampexplore.model.graph import Value
from ampexplore.runtime.stats.ranges import Ranges


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.gain = nn.Linear(4, 4), nn.Parameter(torch.ones(4))

    def forward(self, x):
        hidden = self.fc(x).relu()
        return (hidden * self.gain).mean()


def test_a_whole_training_step():
    table = ax.capture(Net(), torch.randn(2, 4), dtype="bf16").table()
    assert_expected_inline(
        listing(table, "phase", "op", "call", "in_dtypes", "out_dtypes", "autocast", "reason"),
        """\
forward aten._to_copy.default linear float32 bfloat16 bfloat16 autocast
forward aten._to_copy.default linear float32 bfloat16 bfloat16 autocast
forward aten._to_copy.default linear float32 bfloat16 bfloat16 autocast
forward aten.addmm.default linear bfloat16,bfloat16,bfloat16 bfloat16 bfloat16 -
forward aten.relu.default relu bfloat16 bfloat16 bfloat16 -
forward aten.mul.Tensor mul bfloat16,float32 float32 bfloat16 promotion
forward aten.mean.default mean float32 float32 bfloat16 -
backward aten.ones_like.default backward float32 float32 - -
backward aten.div.Scalar MeanBackward0 float32 float32 - -
backward aten.mul.Tensor MulBackward0 float32,bfloat16 float32 - promotion
backward aten.mul.Tensor MulBackward0 float32,float32 float32 - -
backward aten._to_copy.default MulBackward0 float32 bfloat16 - autograd
backward aten.sum.dim_IntList MulBackward0 float32 float32 - -
backward aten.threshold_backward.default ReluBackward0 bfloat16,bfloat16 bfloat16 - -
backward aten.mm.default AddmmBackward0 bfloat16,bfloat16 bfloat16 - -
backward aten.sum.dim_IntList AddmmBackward0 bfloat16 bfloat16 - -
backward aten._to_copy.default ToCopyBackward0 bfloat16 float32 - autograd
backward aten._to_copy.default ToCopyBackward0 bfloat16 float32 - autograd""",
    )


@pytest.mark.parametrize("name", MODELS)
def test_ops_and_dtypes_are_those_of_plain_torch(name):
    model, args, kwargs = build(name)
    table = ax.capture(model, args, kwargs, dtype="bf16").table()
    with PlainLog() as log:
        with torch.autocast("cpu", dtype=torch.bfloat16):
            output = model(*args, **kwargs)
        getattr(output, "loss", output).backward()
    plain = [(op, dtypes) for op, dtypes in log.ops if op.startswith("aten.")]
    assert list(zip(table.op, table.out_dtypes, strict=True)) == plain
    assert set(table.module) <= set(dict(model.named_modules()))


def test_lines_modules_and_dataflow():
    table = ax.capture(Net(), torch.randn(2, 4)).table()
    addmm = one(table, op="aten.addmm.default")
    assert (addmm.module, addmm.file, addmm.line) == ("fc", __file__, line_of(Net, "self.fc(x)"))
    assert (addmm.out_shapes, addmm.device) == (((2, 4),), "cpu")
    assert one(table, op="aten.relu.default").inputs == (addmm.id,)
    derivative = one(table, op="aten.mm.default")
    assert (derivative.module, derivative.line, derivative.forward_id) == ("fc", addmm.line, addmm.id)


def test_a_model_of_torchs_own_modules_gets_the_line_of_the_capture():
    def capture():
        return ax.capture(nn.Sequential(nn.Linear(2, 2)), torch.ones(2))

    assert set(capture().table().line) == {line_of(capture, "ax.capture")}


def test_modules_reached_through_a_function():
    student, teacher, x = Net(), Net(), torch.randn(2, 4)
    assert set(ax.capture(lambda: student(x)).table().module) == {"", "fc"}
    assert set(ax.capture(lambda: student.fc(x)).table().module) == {"fc"}
    both = ax.capture(lambda: student(x) - teacher(x)).table()
    assert {row.module for row in rows(both, op="aten.addmm.default")} == {"student.fc", "teacher.fc"}


def test_a_module_made_on_the_fly_belongs_to_its_caller():
    class Inner(nn.Module):
        def forward(self, x):
            return nn.Tanh()(x)

    table = ax.capture(nn.Sequential(Inner()), torch.ones(2)).table()
    assert one(table, op="aten.tanh.default").module == "0"


def test_a_modules_own_hooks_are_inside_it():
    model = nn.Sequential(nn.Identity())
    model[0].register_forward_hook(lambda module, args, out: out.sin())
    assert one(ax.capture(model, torch.ones(2)).table(), op="aten.sin.default").module == "0"


def test_ranges_and_nonfinite_counts():
    def scale(x):
        return x.half() * 1000

    table = ax.capture(scale, torch.tensor([-3.0, 0.5, 100.0, math.nan, -70.0])).table()
    cast, product = table.itertuples()
    assert (cast.max_abs, cast.nonfinite) == (100, 1)
    assert (product.max_abs, product.nonfinite) == (3000, 3)


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (torch.tensor([1.0, -math.inf, -2.0, math.nan]).bfloat16(), (-2, 1, 2)),
        (torch.full((3,), math.inf), (None, None, 3)),
        (torch.arange(6).view(2, 3).t()[1:], (1, 5, 0)),
        (torch.tensor([2.0, math.inf]).expand(5, 2), (2, 2, 5)),
        (torch.tensor([3 + 4j]), (5, 5, 0)),
        (torch.tensor([0.5, 448.0]).to(torch.float8_e4m3fn), (0.5, 448, 0)),
        (torch.tensor([True, False]), (0, 1, 0)),
        (torch.tensor(1e300, dtype=torch.float64), (1e300, 1e300, 0)),
        (torch.empty(0, 2), (None, None, 0)),
    ],
)
def test_ranges_read_at_once_or_at_the_end_as_on_a_gpu(tensor, expected, either_path):
    ranges, value = Ranges("cpu"), Value("", tuple(tensor.shape), "cpu")
    ranges.measure(tensor, value)
    ranges.fetch()
    assert (value.low, value.high, value.nonfinite) == expected


def test_memory_that_was_never_written_has_no_range():
    def fill_in_parts(x):
        out = torch.empty(2, 3)
        out[0] = x
        out.index_put_((torch.tensor([1]),), x)
        return out

    table = ax.capture(fill_in_parts, torch.ones(3)).table()
    for op in ("aten.empty.memory_format", "aten.select.int", "aten.index_put_.default"):
        assert math.isnan(one(table, op=op).max_abs)
    assert one(table, op="aten.copy_.default").max_abs == 1


def test_a_write_through_a_view_reaches_the_readers_of_its_base():
    def overwrite(x):
        total = torch.zeros(2, 3)
        total[0].add_(x)
        return total.sum()

    table = ax.capture(overwrite, torch.ones(3)).table()
    assert one(table, op="aten.sum.default").inputs == (one(table, op="aten.add_.Tensor").id,)


@pytest.mark.parametrize("rules", ["cpu", "cuda"])
def test_inference_mode_shows_the_same_ops_as_no_grad(rules):
    def composites(x, w, target):
        hidden = F.interpolate(F.instance_norm(F.conv1d(x, w)), scale_factor=2.0, mode="linear")
        return F.cross_entropy(hidden.flatten(1), target), torch.einsum("bcl,bdl->bcd", hidden, x.repeat(1, 1, 2))

    args = torch.randn(2, 3, 4), torch.randn(3, 3, 1), torch.tensor([0, 1])
    tables = [ax.capture(composites, args, mode=mode, rules=rules).table() for mode in ("no_grad", "inference")]
    no_grad, inference = (listing(table, "op", "call", "out_dtypes", "reason") for table in tables)
    assert inference == no_grad


@pytest.mark.skipif(not hasattr(torch.overrides, "redispatch_function"), reason="needs torch 2.13")
def test_the_calls_inside_multi_head_attention_are_named():
    x = torch.randn(3, 2, 8)
    table = ax.capture(nn.MultiheadAttention(8, 2), (x, x, x)).table()
    assert {"linear", "bmm", "softmax"} <= set(table.call)


def test_the_optimizer_has_a_phase_of_its_own():
    model = Net()
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")

    def step(x):
        scaler.scale(model(x)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    table = ax.capture(step, torch.randn(2, 4)).table()
    assert list(dict.fromkeys(table.phase)) == ["forward", "backward", "optimizer"]
    assert set(table[table.line > line_of(step, ".backward()")].query("module == ''").phase) >= {"optimizer"}
    assert len(rows(table, op="aten.threshold_backward.default")) == 1


def test_other_threads_are_not_recorded():
    model, seen = Net(), []

    def train_elsewhere():
        model(torch.ones(2, 4)).backward()
        seen.append(model.gain.grad is not None)

    def fn(x):
        thread = threading.Thread(target=train_elsewhere)
        thread.start()
        thread.join()
        return x.sin()

    assert list(ax.capture(fn, torch.ones(2)).table().op) == ["aten.sin.default"]
    assert seen == [True]


def test_cond_is_an_opaque_node_and_trains_what_its_branches_close_over():
    layer = nn.Linear(2, 2)

    def step(x):
        loss = torch.cond(x.sum() > 0, lambda x: layer(x).sin(), lambda x: layer(x).cos(), (x,)).sum()
        return loss, torch.autograd.grad(loss, layer.weight)

    for _ in range(10):  # More than dynamo's limit of recompiles.
        run = ax.capture(step, torch.ones(2, 2), autocast=False)
        assert run.exception is None
    assert all_same_bits(run.output, step(torch.ones(2, 2)))
    assert one(run.table(), op="higher_order.cond", phase="forward").kind == "opaque"


def test_a_lazy_module_keeps_its_new_weights_and_the_capture_says_so():
    model = nn.LazyLinear(3)
    run = ax.capture(model, torch.ones(2, 2))
    assert "lazy module" in " ".join(run.notes())
    assert same_bits(ax.capture(model, torch.ones(2, 2)).output, run.output)
    assert model.weight.grad is None


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_torchscript_module():
    table = ax.capture(torch.jit.script(nn.Sequential(nn.Linear(2, 2))), torch.ones(2, 2)).table()
    assert one(table, op="aten.addmm.default").out_dtypes == ("bfloat16",)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_range_of_a_cast_is_that_of_its_result(dtype):
    ties = [torch.tensor([-1 - step * 2.0**-bits, 1 + step * 2.0**-bits]) for bits in (8, 11) for step in (1, 3)]
    tensors = ties + [torch.randn(5) * 10.0**power for power in range(-12, 8)]
    run = ax.capture(lambda tensors: [tensor.to(dtype) for tensor in tensors], (tensors,))
    for node, source, result in zip(run._captured.recording.stages["eager"].nodes, tensors, run.output, strict=True):
        value, finite = node.outputs[0], result[result.isfinite()].tolist()
        assert (value.low, value.high) == (min(finite, default=None), max(finite, default=None))
        assert value.nonfinite == len(result) - len(finite)
        assert value.flushed == (int(((result == 0) & (source != 0)).sum()) if dtype is torch.float16 else None)


def test_the_typical_magnitude_ignores_zeros_and_outliers():
    x = torch.full((64, 31), -0.25)
    x[:, 0], x[::2] = 1e4, 0
    (node,) = ax.capture(torch.neg, x)._captured.recording.stages["eager"].nodes
    assert (node.outputs[0].typical, node.outputs[0].max_abs) == (0.25, 1e4)


def test_a_librarys_file_is_shown_with_its_package():
    from transformers.activations import NewGELUActivation
    from transformers.models.llama.modeling_llama import rotate_half

    for fn, label in ((NewGELUActivation(), "activations.py"), (rotate_half, ".../modeling_llama.py")):
        recording = ax.capture(fn, torch.ones(2))._captured.recording
        assert recording.place(recording.by_id["e0"].call.site).startswith(f"transformers/{label}:")
