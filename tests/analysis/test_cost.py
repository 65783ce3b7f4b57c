"""`cost()`, and the notes on what mixed precision fails to save."""

import functools

import pytest
import torch
import torch.nn.functional as F
from helpers import TESTS, line_of, one
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

import ampexplore as ax
from ampexplore.analysis import savings
from ampexplore.analysis.cost import StepCost


def counted_by_torch(fn, *args):
    with FlopCounterMode(display=False) as counter:
        fn(*args).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("fake", [False, True])
def test_flops_are_torchs_own(fake):
    model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.ConvTranspose1d(8, 6, 2, 2), nn.Linear(28, 8))
    model[1].weight.requires_grad_(False)
    x = torch.randn(2, 4, 16)
    cost = ax.capture(model, x, dtype="bf16", rules="cuda", fake=fake).cost()
    assert cost.flops.sum() == counted_by_torch(model, x)
    assert list(cost.flops) == sorted(cost.flops, reverse=True) and cost.attrs["half_flop_share"] == 1


def test_fused_attention_counts_as_its_products_and_the_scores_once_more():
    q, k = torch.randn(2, 2, 5, 8, requires_grad=True), torch.randn(2, 2, 7, 8, requires_grad=True)
    with sdpa_kernel(SDPBackend.MATH):
        products = counted_by_torch(F.scaled_dot_product_attention, q, k, k)
    run = ax.capture(F.scaled_dot_product_attention, (q, k, k), rules="cuda")
    assert "flash" in "".join(run.table().op)
    assert run.cost().flops.sum() == products + 2 * (2 * 2) * 5 * 7 * 8


@pytest.mark.parametrize(
    ("fn", "shapes", "flops"),
    [
        (torch.mv, [(3, 4), (4,)], 2 * 3 * 4),
        (torch.addbmm, [(3, 5), (2, 3, 4), (2, 4, 5)], 2 * 2 * 3 * 4 * 5),
        (lambda c, a, b: c.clone().addmm_(a, b), [(3, 5), (3, 4), (4, 5)], 2 * 3 * 4 * 5),
        (torch._grouped_mm, [(2, 8, 16), (2, 16, 32)], 2 * 2 * 8 * 16 * 32),
        (nn.LSTM(4, 8), [(3, 2, 4)], 2 * (3 * 2) * (4 * 8) * (4 + 8)),
    ],
)
def test_products_for_which_torch_has_no_formula(fn, shapes, flops):
    run = ax.capture(fn, [torch.ones(shape) for shape in shapes], mode="no_grad", autocast=False)
    assert (run.exception, run.cost().flops.sum()) == (None, flops)


def uncounted(run):
    return StepCost(run._captured.recording).uncounted


def test_a_kernel_that_cannot_be_seen_counts_by_its_authors_formula_or_is_named():
    @torch.library.custom_op("cost_test::hidden", mutates_args=())
    def hidden(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() * 2)

    run = ax.capture(hidden, torch.ones(3), mode="no_grad")
    assert run.cost().flops.isna().any() and uncounted(run) == ["cost_test.hidden"]
    register_flop_formula(torch.ops.cost_test.hidden)(lambda shape, out_shape: 7 * shape[0])
    assert ax.capture(hidden, torch.ones(3), mode="no_grad").cost().flops.sum() == 21


def test_the_bytes_of_one_layer(tmp_path):
    run = ax.capture(nn.Linear(8, 4, bias=False), torch.randn(2, 8, requires_grad=True), dtype="bf16")
    for cost in (run.cost(), ax.load(run.save(tmp_path / "run.ampx")).cost()):
        forward, backward = (one(cost, call="linear", phase=phase) for phase in ("forward", "backward"))
        operands = 2 * 8 + 4 * 8
        assert (forward.dtype, forward.cast_bytes, forward.saved_bytes) == ("bfloat16", 2 * operands, 2 * operands)
        assert forward.bytes_written == 2 * operands + 2 * (2 * 4)
        assert (backward.dtype, backward.cast_bytes, backward.saved_bytes) == ("bfloat16", 4 * operands, 0)


def kept_by_autograd(model, x, autocast):
    stored = {tensor.untyped_storage().data_ptr() for tensor in (*model.parameters(), *model.buffers())}
    kept = {}

    def pack(tensor):
        if tensor.untyped_storage().data_ptr() not in stored:
            kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor), torch.autocast("cpu", enabled=autocast):
        model(x)
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())


class Heads(nn.Module):
    """Autocast casts the input for each projection, and keeps the softmax twice."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(8, 8) for _ in "qkv")

    def forward(self, x):
        x = F.layer_norm(x.float().tanh(), (8,))
        return (self.q(x) @ self.k(x).mT).float().softmax(-1) @ self.v(x)


def test_saved_bytes_are_those_of_plain_runs_with_and_without_autocast():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU(), Heads(), nn.Linear(8, 8)), torch.randn(6, 8)
    cost = ax.capture(model, x, dtype="bf16").cost()
    assert cost.attrs["saved_bytes"] == cost.saved_bytes.sum() == kept_by_autograd(model, x, True)
    assert cost.attrs["saved_bytes_in_float32"] == kept_by_autograd(model, x, False)


def test_a_file_of_the_first_release_says_what_it_cannot_know():
    cost = ax.load(TESTS / "files" / "format-1.ampx").cost()
    assert cost.flops.isna().all() and cost.bytes_written.sum() > cost.cast_bytes.sum() > 0
    assert (cost.attrs["half_flop_share"], cost.attrs["saved_bytes_in_float32"]) == (None, None)
    assert "The FLOPs are unknown" in " ".join(cost.attrs["notes"])


def notes(run, check):
    return [finding.line for finding in run.findings if finding.check == check]


def test_only_a_large_product_that_autocast_passes_over_is_named():
    def experts(x, w, small, narrow):
        torch.mm(x, small, out=torch.empty(64, 2))
        with torch.autocast("cuda", enabled=False):
            x @ w[0]
        x, w = (x.bfloat16(), w.bfloat16()) if narrow else (x, w)
        return torch._grouped_mm(x, w, offs=torch.tensor([32, 64], dtype=torch.int32))

    args = torch.randn(64, 32), torch.randn(2, 32, 64), torch.randn(32, 2)
    wide, narrow = (ax.capture(experts, (*args, flag), dtype="bf16", rules="cuda", mode="no_grad") for flag in (0, 1))
    assert (notes(wide, "float32-matmul"), notes(narrow, "float32-matmul")) == ([line_of(experts, "_grouped_mm")], [])
    assert "on none of CUDA autocast's lists" in wide.findings[0].message
    assert narrow.cost().attrs["half_flop_share"] == 64 / (64 + 64 + 2)


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.first, self.second = (nn.Linear(16, 16) for _ in range(3))
        self.positions = nn.Parameter(torch.zeros(8, 16))

    def forward(self, x, embeds):
        x = self.embed(x) + self.positions if embeds else x
        x = x + self.first(x) + self.second(x)
        return x + self.first(F.layer_norm(x, (16,)))


def by_row(x, w):
    return x * (x @ w)[..., :1]


def inside_torch(x, w):
    return F.normalize(x @ w, dim=-1)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: (Stream(), (x, False)),
        lambda x: (Stream(), (x, True)),
        lambda x: (by_row, (x, torch.randn(16, 1))),
        lambda x: (inside_torch, (x, torch.randn(16, 16))),
        lambda x: (nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True), (x,)),
    ],
)
def test_no_note_on_a_promotion_that_is_meant_or_cannot_be_changed(make):
    run = ax.capture(*make(torch.randn(4, 8, 16)), dtype="fp16", rules="cuda")
    assert "promotion" in set(run.table().query("phase == 'forward'").reason)
    assert notes(run, "promotion") == []


def test_a_promotion_beside_a_residual_stream_is_still_noted():
    def block(x, w, bias):
        hidden = (x @ w + bias).relu()
        return x + hidden @ w.T

    run = ax.capture(block, (torch.randn(8, 16), torch.randn(16, 64), torch.randn(64)), dtype="bf16")
    assert notes(run, "promotion") == [line_of(block, "+ bias")]


def test_a_product_of_integers_has_no_flops(tmp_path):
    run = ax.capture(torch.mm, (torch.ones(2, 2, dtype=torch.int64),) * 2)
    assert (run.cost().flops.sum(), run.cost().attrs["half_flop_share"]) == (0, None)
    assert run.to_html(tmp_path / "r.html", "eager").exists()


class Applied(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn, self.gain, self.linear = fn, nn.Parameter(torch.ones(8)), nn.Linear(8, 8)

    def forward(self, x):
        return self.fn(self.linear, x + self.gain)


@pytest.mark.parametrize(
    "fn",
    [
        lambda linear, x: linear(F.layer_norm(x, (8,))),
        lambda linear, x: linear(F.group_norm(x, 2)),
        lambda linear, x: linear(torch.native_dropout(x, 0.5, True)[0]),
        lambda linear, x: linear(F.max_pool1d(x.repeat(1, 2), 2)),
        lambda linear, x: linear(torch.std_mean(x.expand(3, 6, 8), 0)[1]),
        lambda linear, x: linear(x).double() @ linear.weight.double(),
    ],
)
def test_what_float32_would_keep_of_an_op_with_several_results_and_of_float64(fn):
    model, x = Applied(fn), torch.randn(6, 8)
    cost = ax.capture(model, x, dtype="bf16").cost()
    assert cost.attrs["saved_bytes_in_float32"] == kept_by_autograd(model, x, False)


def test_a_selective_checkpoint_keeps_its_cache():
    def step(x, w):
        contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        return checkpoint(lambda h: ((h @ w).tanh() @ w).tanh(), x, use_reentrant=False, context_fn=contexts)

    cost = ax.capture(step, (torch.randn(6, 8, requires_grad=True), torch.randn(8, 8)), autocast=False).cost()
    assert cost.attrs["saved_bytes"] == 3 * 4 * (6 * 8)  # The input, and the two products.


def test_memory_that_cannot_be_seen_is_named():
    def boxed(linear, x):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: lambda: tensor, lambda box: box()):
            return linear(x)

    def said(fn):
        return " ".join(ax.capture(Applied(fn), torch.randn(2, 3, 8)).cost().attrs["notes"])

    assert "Saved-tensor hooks decide" in said(boxed)
    assert "whatever is kept for relu_" in said(lambda linear, x: linear(x).view(-1).relu_())
    run = ax.capture(Applied(lambda fc, x: checkpoint(fc, x, use_reentrant=False).add_(1)), torch.randn(2, 3, 8))
    assert not run._captured.recording.stages["eager"].kept_notes


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("gradients", [1, 2])
def test_each_gradient_of_a_convolution_costs_as_much_as_forward(kind, groups, gradients):
    x = torch.randn(2, 4, 9, requires_grad=gradients == 2)
    flops = ax.capture(kind(4, 8, 3, stride=2, groups=groups), x).cost().groupby("phase").flops.sum()
    positions = 4 if kind is nn.Conv1d else 9
    assert flops["forward"] == 2 * 2 * positions * (4 * 8 * 3 // groups) == flops["backward"] / gradients


def view_of(run):
    step = StepCost(run._captured.recording)
    return {"headline": savings.headline(step)} | {
        one.topic: f"{one.claim} {one.detail}" for one in savings.reasons(step)
    }


def test_products_within_an_op_are_unknown_and_not_none():
    run = ax.capture(lambda w: torch.matrix_exp(w) @ w, torch.randn(8, 8), rules="cuda", mode="no_grad")
    assert run.cost().flops.isna().any() and "leave out matrix_exp" in " ".join(run.cost().attrs["notes"])
    assert view_of(run)["headline"].startswith("All of the counted FLOPs")


def test_float64_traffic_goes_by_its_name():
    run = ax.capture(lambda w: w.double() @ w.double(), torch.randn(8, 8), mode="no_grad")
    assert "other float64 results" in view_of(run)["Traffic"] and "float32" not in view_of(run)["Traffic"]


class WideBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return gradient.float() @ w.T, x.float().T @ gradient.float()


class CastInputs(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return gradient @ w.T, x.T @ gradient


def in_float32_region(x, w):
    with torch.autocast("cuda", torch.float32):
        return x @ w


@pytest.mark.parametrize(
    ("fn", "rules", "reason"),
    [
        (WideBackward.apply, "cpu", "its operands are float32, and autocast is off in WideBackward.backward"),
        (CastInputs.apply, "cpu", "CastInputs has custom_fwd(cast_inputs=torch.float32)"),
        (in_float32_region, "cuda", "the autocast region there has dtype=torch.float32"),
    ],
)
def test_the_reason_for_float32_flops(fn, rules, reason):
    run = ax.capture(fn, [torch.randn(8, 8, requires_grad=True) for _ in "xw"], dtype="bf16", rules=rules)
    assert reason in view_of(run)["FLOPs"] and notes(run, "float32-matmul") == []


@pytest.mark.parametrize(("before", "noted"), [(lambda x, w: x + x @ w, 0), (lambda x, w: x @ w, 1)])
def test_only_a_functions_own_gradient_is_said_to_be_cast(before, noted):
    args = [torch.randn(8, 8, requires_grad=True) for _ in "xw"]
    run = ax.capture(lambda x, w: WideBackward.apply(before(x, w), w), args, dtype="bf16")
    assert len(notes(run, "function-gradient-dtype")) == noted


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w, b: F.layer_norm(x @ w + b, (16,)),
        lambda x, w, b: (x @ w * b).float().softmax(-1),
        lambda x, w, b: x - x @ w,
    ],
)
def test_no_note_on_a_promotion_whose_float32_is_needed(fn):
    run = ax.capture(fn, (torch.randn(32, 16), torch.randn(16, 16), torch.randn(16)), dtype="bf16", rules="cuda")
    assert "promotion" in set(run.table().reason) and notes(run, "promotion") == []


def test_a_promotion_of_two_half_formats_blames_no_float32_operand():
    run = ax.capture(torch.mul, (torch.randn(32, 16).bfloat16(), torch.randn(16).half()))
    (note,) = (finding for finding in run.findings if finding.check == "promotion")
    assert "widens bfloat16 and float16 to float32 because neither holds the other" in note.message
