"""`cost()`, and the notes on what mixed precision fails to save."""

import pytest
import torch
import torch.nn.functional as F
from helpers import TESTS, line_of, one
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

import ampexplore as ax


def counted_by_torch(fn, *args):
    with FlopCounterMode(display=False) as counter:
        fn(*args).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("fake", [False, True])
def test_flops_are_torchs_own(fake):
    model = nn.Sequential(nn.Conv1d(4, 8, 3, groups=2), nn.ConvTranspose1d(8, 6, 2, 2), nn.Linear(28, 8))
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


def test_a_kernel_that_cannot_be_seen_counts_by_its_authors_formula_or_is_named():
    @torch.library.custom_op("cost_test::hidden", mutates_args=())
    def hidden(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() * 2)

    cost = ax.capture(hidden, torch.ones(3), mode="no_grad").cost()
    assert cost.flops.isna().any() and "leave out cost_test.hidden" in " ".join(cost.attrs["notes"])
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
