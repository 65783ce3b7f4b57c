"""`check_op` on ops that are written out here. What is wrong with each follows from its few lines."""

import copy
import random
import subprocess

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import all_same_bits, line_of, load_file
from op_cases import alarms, op_case, run_code
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampexplore as ax
from ampexplore.ops.location import located


def check(op, *args, **options):
    return ax.check_op(op, args, **{"compiled": False, **options})


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def checks_of(found):
    return [finding.check for finding in alarms(found)]


def function(forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (torch.autograd.Function,), methods)


def doubling(factor):
    return function(lambda ctx, x: 2 * x, lambda ctx, dy: factor * dy)


def double(x):
    return 2 * x


def test_the_table_has_a_row_for_each_condition_and_result():
    x = leaf(4, 6)
    table = check(doubling(2.04), x, reference=double).table()
    assert list(table.columns[:6]) == ["condition", "result", "dtype", "error", "allowed", "outcome"]
    example = table[table.condition == "example"].set_index("result")
    assert example.outcome.to_dict() == {"output": "right", "gradient of x": "wrong", "memory": "right"}
    assert example.error["gradient of x"] == pytest.approx(0.02, rel=1e-4)
    assert set(table[table.condition == "bfloat16"].dtype) == {"bfloat16", ""}
    assert not table.duplicated(["condition", "result"]).any()


def test_a_fault_under_every_condition_is_one_finding_with_its_factor():
    found = check(doubling(2.04), leaf(4, 6), reference=double)
    (finding,) = found.findings
    assert (finding.check, finding.condition, finding.phase) == ("op-values", "example", "backward")
    assert "by a factor of 1.02." in finding.message and len(finding.also_under) > 20
    assert not found.ok and not found


def test_two_faults_are_two_findings():
    def op(x):
        return doubling(2.04).apply(x.as_strided(x.shape, x.contiguous().stride()))

    assert sorted(checks_of(check(op, leaf(4, 6), reference=double))) == ["op-layout", "op-values"]


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        (np.s_[:, -3:], "the last 3 columns"),
        (np.s_[0], "the first row"),
        (np.s_[2:5, :2], "the first 2 columns of rows 2 to 4"),
        (np.s_[:, 1::2], "columns 1, 3, 5 and so on"),
    ],
)
def test_where_an_error_lies(wrong, said):
    truth = torch.rand(8, 12) + 1
    got = truth.clone()
    got[wrong] = 0
    assert located(got, truth, 0.01) == f"The error lies in {said}, where the op gives zeros."


class Norm(nn.Module):
    def __init__(self, uses_weight_in_backward=True):
        super().__init__()
        self.weight, self.is_right = nn.Parameter(torch.ones(8)), uses_weight_in_backward
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        unit = F.normalize(x, dim=-1)
        return unit * self.weight if self.is_right else unit + unit.detach() * (self.weight - 1)


def test_weights_that_are_all_ones_do_not_hide_a_fault_and_nothing_of_the_users_changes():
    op, reference, x = Norm(uses_weight_in_backward=False), Norm(), leaf(4, 8)
    x.grad = torch.ones_like(x)

    def state():
        tensors = [x, x.grad, *op.state_dict().values(), *reference.state_dict().values(), torch.get_rng_state()]
        settings = torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()
        return copy.deepcopy([t.detach() for t in tensors]), id(op.weight), op.weight.grad, random.random, settings

    before = state()
    (finding,) = alarms(check(op, x, reference=reference))
    after = state()
    assert all_same_bits(before[0], after[0]) and before[1:] == after[1:]
    assert (finding.check, finding.condition) == ("op-values", "new values")
    with pytest.raises(AssertionError):
        run_code(finding, op=op, reference=reference, x=x)


def test_a_tensor_that_the_op_refers_to_is_put_back():
    counter = torch.zeros(())

    def op(x):
        counter.add_(1)
        counter.numpy()[...] += 1
        return 2 * x

    assert check(op, leaf(4, 6), reference=double).ok and counter == 0


def test_a_refusal_is_listed_and_the_next_best_size_is_tried():
    def op(x):
        assert x.shape[1] % 8 == 0, "the width must be a multiple of 8"
        return F.pad(2 * x[:, :1024], (0, max(0, x.shape[1] - 1024)))

    found = check(op, leaf(4, 16), reference=double)
    table = found.table()
    assert set(table[table.condition == "x [4, 19]"].outcome) == {"refused"}
    assert [(finding.check, finding.condition) for finding in found.findings] == [("op-size", "x [4, 1104], bfloat16")]
    assert "the last 80 columns" in found.findings[0].message


def flat_double(x):
    return 2 * x.view(-1).view(x.shape)


def test_an_accidental_error_on_a_layout_is_a_warning_at_its_line():
    def op(x):
        return flat_double(x)

    (finding,) = check(op, leaf(4, 6), reference=double).findings
    assert (finding.check, finding.severity, finding.line) == ("op-layout", "warning", line_of(flat_double, "view"))
    assert "+        x = x.contiguous()\n         return flat_double(x)" in finding.patch


def test_a_structure_that_the_op_counts_on_is_kept_and_no_fault():
    def op(logits, probabilities):
        return logits.logsumexp(-1) - (logits * probabilities).sum(-1)

    def reference(logits, probabilities):
        return -(logits.log_softmax(-1) * probabilities).sum(-1)

    one_hot = F.one_hot(torch.arange(4), 6).float()
    found = check(op, leaf(4, 6) * 0.1, one_hot, reference=reference)
    assert "op-values" not in checks_of(found) and "op-size" not in checks_of(found)
    assert "op-assumes" in [finding.check for finding in found.findings]
    assert any("[7, 6]" in name for name in found.table().condition)


def test_a_stale_cache_is_not_taken_for_a_structure():
    cache = {}

    def op(x):
        return cache.setdefault((x.shape, x.dtype), 2 * x).clone()

    assert not check(op, torch.randn(4, 6), reference=double).ok


def test_a_write_past_the_end_is_found_and_not_recorded():
    def op(x):
        out = torch.empty(x.shape)
        memory = torch.empty(0).set_(out.untyped_storage())
        memory[: -(-x.numel() // 8) * 8] = F.pad(2 * x.flatten(), (0, -x.numel() % 8))
        return out.to(x.dtype)

    found = check(op, torch.randn(4, 6), reference=double)
    (finding,) = alarms(found)
    assert (finding.check, finding.line) == ("op-out-of-bounds", line_of(op, "out = "))
    with pytest.raises(RuntimeError, match="out of bounds"):
        found.capture(finding.condition)


def test_an_operand_may_be_written_only_if_that_is_declared():
    def in_place(marks_dirty):
        def forward(ctx, x):
            x.detach().mul_(2)
            if marks_dirty:
                ctx.mark_dirty(x)
            return x

        return function(forward, lambda ctx, dy: 2 * dy)

    assert checks_of(check(in_place(False), leaf(4, 6) * 1, reference=double)) == ["op-overwrites"]
    assert checks_of(check(in_place(True), leaf(4, 6) * 1, reference=double)) == []


def test_what_both_write_into_an_argument_is_compared():
    def writing(factor):
        def op(x, out):
            out.copy_(factor * x)

        return op

    example = torch.randn(4, 6), torch.zeros(4, 6)
    assert check(writing(2), *example, reference=writing(2)).ok
    (finding,) = check(writing(3), *example, reference=writing(2)).findings
    with pytest.raises(AssertionError):
        run_code(finding, op=writing(3), reference=writing(2), x=example[0], out=example[1])


def test_a_buffer_that_calls_share_is_found():
    def forward(ctx, x):
        forward.saved = x.detach()
        return x * x

    square = function(forward, lambda ctx, dy: 2 * forward.saved * dy)
    assert checks_of(check(square, leaf(4, 6), reference=lambda x: x * x)) == ["op-reuse"]


def test_an_op_without_a_backward_is_found():
    assert checks_of(check(lambda x: 2 * x.detach(), leaf(4, 6), reference=double)) == ["op-values"]


def test_further_examples_are_tried():
    def op(x, negate=False):
        return 2 * x

    found = check(
        op, leaf(4, 6), reference=lambda x, negate=False: -2 * x if negate else 2 * x, inputs=[(leaf(2, 3), True)]
    )
    assert [finding.condition for finding in alarms(found)] == ["inputs[0]"]


@pytest.mark.parametrize(("factor", "checks"), [(2, []), (2.02, ["op-derivative"])])
@pytest.mark.parametrize(
    "reference", [None, lambda x: torch.from_numpy(2 * x.detach().numpy())], ids=["alone", "numpy"]
)
def test_gradients_with_no_reference_for_them_are_held_to_finite_differences(factor, checks, reference):
    op, x = doubling(factor), leaf(4, 6)
    found = check(op, x, reference=reference)
    assert checks_of(found) == checks
    assert any("reference" in sentence for sentence in found.findings.unchecked)
    for finding in found.findings:
        with pytest.raises(AssertionError):
            run_code(finding, Custom=op, x=x)
        run_code(finding, Custom=doubling(2), x=x)


@pytest.mark.parametrize("op", [torch.relu, torch.abs, torch.round, torch.fft.rfft, lambda x: F.dropout(x, 0.5)])
def test_kinks_jumps_and_random_masks_are_no_faults_of_a_derivative(op):
    assert check(op, leaf(16, 24)).ok


def test_an_op_that_draws_other_numbers_than_its_reference_is_incomplete():
    found = check(lambda x: x * (torch.rand_like(x) < 0.5) * 2, leaf(4, 6), reference=lambda x: F.dropout(x.mT, 0.5).mT)
    assert found.ok and not found.findings.complete
    with pytest.raises(AssertionError, match="Incomplete"):
        ax.assert_clean(found)
    ax.assert_clean(found, ignore="incomplete")


def test_masks_with_other_constants_agree():
    def masking(constant):
        return lambda x: x.masked_fill(torch.ones_like(x, dtype=torch.bool).triu(1), constant)

    for constant in (-2e4, -torch.inf):
        assert check(masking(-1e4), leaf(4, 6), reference=masking(constant)).ok
    assert not check(masking(0), leaf(4, 6), reference=masking(-torch.inf)).ok


def test_assert_clean_raises_with_the_code_and_can_ignore_a_check():
    found = check(doubling(3), leaf(4, 6), reference=double)
    with pytest.raises(AssertionError) as raised:
        ax.assert_clean(found)
    assert found.findings[0].code.splitlines()[-1] in str(raised.value)
    ax.assert_clean(found, ignore="op-values")


@pytest.mark.parametrize(
    ("op", "options", "error", "cause"),
    [
        (double, {"reference": lambda x: x @ x}, ValueError, "reference raises on the example.*RuntimeError"),
        (double, {"reference": lambda x: (x, x)}, ValueError, "cannot be paired: the op returns 1 tensor"),
        (double, {"reference": lambda x: x.sum(0)}, ValueError, r"shape \[4, 8\], and the reference's \[8\]"),
        (double, {"reference": torch.ones(2)}, TypeError, "reference must be a function"),
        (lambda x: None, {}, ValueError, "returns no tensor"),
        (double, {"inputs": torch.ones(2)}, TypeError, "iterable of batches"),
        (
            double,
            {"reference": double, "inputs": [((torch.ones(2),), {})]},
            ValueError,
            r"inputs\[0\] cannot be checked",
        ),
        (nn.Linear(8, 8), {"reference": nn.Linear(8, 8)}, ValueError, "different values of weight and bias"),
    ],
)
def test_bad_input_gets_an_error_that_names_the_cause(op, options, error, cause):
    with pytest.raises(error, match=cause):
        check(op, leaf(4, 8), **options)


def test_a_condition_can_be_captured():
    case = op_case("autocast_linear_relu2")
    found = check(case.op, *case.example(), reference=case.reference)
    run = found.capture("bfloat16 autocast")
    assert isinstance(run.exception, RuntimeError) and run.output.dtype is torch.bfloat16
    assert "op-autocast" in [finding.check for finding in run.findings]
    assert found.capture("x [1, 16]").output.shape == (1, 12)
    with pytest.raises(ValueError, match="Did you mean 'bfloat16 autocast'"):
        found.capture("bfloat16 autocst")


def test_the_capture_of_a_condition_differentiates_a_tensor_in_a_returned_object():
    class Holder:
        def __init__(self, tensor):
            self.tensor = tensor

    def op(x):
        return x.sin(), Holder(x.tanh())

    table = check(op, leaf(4, 6), reference=op).capture("example").table()
    assert table[table.phase == "backward"].op.str.contains("tanh_backward").any()


@pytest.mark.parametrize("kind", [float, torch.as_tensor, np.asarray])
def test_the_code_for_a_wrong_number_among_the_outputs_runs(kind):
    def reference(x):
        return 2 * x, x.abs().max().item()

    def op(x, factor=1.5):
        return 2 * x, kind(factor * x.abs().max().item())

    x = torch.randn(4, 6)
    (finding,) = alarms(check(op, x, reference=reference))
    with pytest.raises(AssertionError):
        run_code(finding, op=op, reference=reference, x=x)
    run_code(finding, op=lambda x: op(x, 1), reference=reference, x=x)


MISSING_RULE = """import torch


@torch.library.custom_op("{name}::project", mutates_args=())
def project(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w.T


def backward(ctx, dy):
    x, w = ctx.saved_tensors
    return dy @ w, dy.T @ x


project.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
"""
MISSING_DECORATORS = """import torch


class Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w.T

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        return dy @ w, dy.T @ x


project = Project.apply
"""


@pytest.mark.parametrize(
    ("source", "rules"), [(MISSING_RULE, "cpu"), (MISSING_DECORATORS, "cuda")], ids=["rule", "decorators"]
)
def test_a_patch_for_autocast_applies_and_mends(source, rules, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file, example = tmp_path / "project.py", (leaf(4, 8), leaf(6, 8))
    file.write_text(source.replace("{name}", "ax_before"))
    (finding,) = alarms(check(load_file(file).project, *example, reference=F.linear, rules=rules))
    assert finding.check == "op-autocast" and f'"{rules}"' in finding.patch
    subprocess.run(["git", "apply"], input=finding.patch, text=True, check=True)
    patched = tmp_path / "patched.py"
    patched.write_text(file.read_text().replace("ax_before", "ax_after").replace('"cuda"', '"cpu"'))
    with torch.autocast("cpu", torch.float16):
        out = load_file(patched).project(*example)
    assert torch.autograd.grad(out.sum(), example)[1].dtype is torch.float32


def test_a_write_that_a_custom_op_does_not_declare_is_one_finding():
    @torch.library.custom_op("ax_check::fill", mutates_args=())
    def fill(x: torch.Tensor, out: torch.Tensor) -> None:
        out.copy_(2 * x)

    fill.register_fake(lambda x, out: None)

    def op(x):
        out = torch.zeros_like(x)
        fill(x, out)
        return out

    found = check(op, torch.randn(4, 6), reference=double, compiled=True)
    (finding,) = alarms(found)
    assert finding.check == "op-overwrites" and "AOTAutograd" in finding.also_under
    with pytest.raises(RuntimeError, match="not defined as mutable"):
        run_code(finding, op=op, x=torch.randn(4, 6))


def test_a_small_update_is_judged_by_itself():
    def step(rate):
        return lambda weight, gradient: weight.sub_(gradient, alpha=rate)

    example = torch.randn(8, 6), torch.randn(8, 6)
    assert check(step(1e-5), *example, reference=step(1e-5)).ok
    assert not check(step(1.1e-5), *example, reference=step(1e-5)).ok


def test_faults_in_two_gradients_are_two_findings():
    add = function(lambda ctx, x, bias: x + bias, lambda ctx, dy: (1.1 * dy, dy[:64].sum(0)))
    assert checks_of(check(add, leaf(4, 6), leaf(6), reference=torch.add)) == ["op-values", "op-size"]


def test_a_slight_fault_at_a_long_size_is_found_in_float32():
    (finding,) = check(lambda x: 2 * x * (1.005 if x.shape[1] > 1024 else 1), leaf(4, 6), reference=double).findings
    assert (finding.check, finding.phase) == ("op-size", "forward") and "by a factor of 1.005." in finding.message


def test_a_nan_that_only_backward_makes_is_found_with_no_reference():
    case = op_case("eps_l2_normalise")
    (finding,) = alarms(check(case.op, *case.example()))
    assert finding.condition == "a row of zeros" and check(case.fixed, *case.example()).ok
    with pytest.raises(AssertionError):
        run_code(finding, op=case.op, x=case.example()[0])


def test_a_missing_decorator_that_stops_backward_at_two_lines_is_one_finding():
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w.T

    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        dw = dy.T @ x
        return dy @ w, dw

    assert checks_of(check(function(forward, backward), leaf(4, 8), leaf(6, 8), reference=F.linear)) == ["op-autocast"]


def test_integers_from_integers_must_be_exact():
    assert not check(lambda x: x + 1, torch.randint(10**6, (4, 6)), reference=lambda x: x.clone()).ok


def test_a_nan_in_the_example_must_be_passed_on():
    x = torch.tensor([[1.0, torch.nan], [2.0, 3.0], [4.0, 5.0]])
    assert not check(lambda x: x.nan_to_num(0).amax(1), x, reference=lambda x: x.amax(1)).ok


def attention(q, k, v, mask):
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~mask, -torch.inf).softmax(-1) @ v


def segment_sums(x, offsets):
    totals = F.pad(x.float().cumsum(0), (0, 0, 1, 0))
    return (totals[offsets[1:]] - totals[offsets[:-1]]).to(x.dtype)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(x.detach())
        return x * len(self.seen)


SOUND = {
    "attention": lambda: (
        F.scaled_dot_product_attention,
        attention,
        (*(leaf(2, 3, 7, 16) for _ in range(3)), torch.ones(2, 1, 7, 7, dtype=torch.bool).tril()),
    ),
    "offsets": lambda: (
        segment_sums,
        lambda x, offsets: torch.stack([part.sum(0) for part in x.split(offsets.diff().tolist())]),
        (leaf(12, 5), torch.tensor([0, 3, 7, 12])),
    ),
    "reentrant checkpoint": lambda: (lambda x: checkpoint(torch.sin, x, use_reentrant=True), torch.sin, (leaf(4, 6),)),
    "mask of floats": lambda: (lambda x, keep: x.masked_fill(keep == 0, 0), torch.mul, (leaf(4, 6), torch.eye(4, 6))),
    "module with a list": lambda: (Remembering(), Remembering(), (leaf(4, 6),)),
    "overlapping view": lambda: (lambda x: x.as_strided(x.shape, x.stride()), lambda x: x * 1, (leaf(4, 6),)),
    "broadcast": lambda: (torch.broadcast_to, lambda x, shape: x.expand(shape), (leaf(5, 1, 5), (5, 5, 5))),
    "in place": lambda: (torch.relu_, torch.relu_, (leaf(4, 6),)),
    "complex": lambda: (torch.mul, None, (leaf(4, 6, dtype=torch.cfloat), leaf(4, 6, dtype=torch.cfloat))),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "attention")) for name in SOUND]
)
def test_a_sound_op_draws_no_alarm(name):
    op, reference, example = SOUND[name]()
    found = check(op, *example, reference=reference)
    assert found.ok and found.findings.complete, found


def test_what_was_found_is_kept_when_the_device_is_lost():
    def op(x):
        if len(x) == 1:
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
        return doubling(3).apply(x)

    found = check(op, leaf(4, 6), reference=double)
    assert {(one.check, one.condition) for one in found.findings} == {
        ("op-out-of-bounds", "x [1, 6]"),
        ("op-values", "example"),
    }
    assert not found.findings.complete
