"""A comparison tells masks from overflows, and from values that are merely large and negative."""

import pytest
import torch
from helpers import line_of

import ampexplore as ax


def scores(x, w):
    product = x @ w
    return product.t().contiguous() / 2


def beyond_float16(which):
    """Operands whose product is beyond float16 in all elements, in one among small ones, or in one among large ones."""
    torch.manual_seed(0)
    w = torch.eye(8) * 400
    x = {"all": 380 + torch.rand(64, 8), "outlier": torch.rand(64, 8) / 100, "edge": torch.rand(64, 8) * 160}[which]
    x[3, 5] = 170 if which == "edge" else 390
    return x, w


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("which", "dtypes"), [("all", ("fp16", "bf16")), ("outlier", ("bf16", "fp16")), ("edge", ("fp16", "bf16"))]
)
def test_an_overflow_on_one_side_is_named_at_its_line(compare, which, dtypes, sign):
    x, w = beyond_float16(which)
    assert scores(sign * x.half(), w.half()).isinf().any() and scores(x.bfloat16(), w.bfloat16()).isfinite().all()
    found = compare(*(ax.capture(scores, (sign * x, w), dtype=dtype, mode="no_grad") for dtype in dtypes))
    assert (found.verdict, found.cause) == ("differs", "precision"), found
    assert (found.places[0].side, found.places[0].line) == ("ab"[dtypes.index("fp16")], line_of(scores, "x @ w"))


@pytest.mark.parametrize("samples", [1, 6])
def test_a_difference_between_large_negative_results_is_one_of_logic(compare, samples):
    def likelihood(x):
        return -x.square().sum(-1)

    def without_the_last(x):
        return -x[:, :-700].square().sum(-1)

    torch.manual_seed(0)
    x = torch.randn(samples, 23_000)
    found = compare(*(ax.capture(fn, x, autocast=False, mode="no_grad") for fn in (likelihood, without_the_last)))
    assert (found.verdict, found.cause) == ("differs", "logic"), found


def masked_logits(fill, scale=1.0):
    def logits(x, w):
        found = x @ w * scale
        mask = torch.full((8, 8), fill or torch.finfo(found.dtype).min, dtype=torch.float32).triu(1)
        return found + mask.to(found.dtype)

    return logits


FILLS = [None, -torch.inf, -1e4, -5e4, -1e5, -1e9, -(2.0**32)]


@pytest.mark.parametrize("fill", FILLS)
def test_a_mask_is_no_overflow(compare, fill):
    torch.manual_seed(0)
    operands = torch.randn(8, 16), torch.randn(16, 8)
    found = compare(*(ax.capture(masked_logits(fill), operands, dtype=d, mode="no_grad") for d in ("fp16", "bf16")))
    assert found.verdict == "rounding" and found.rel_error < 0.02, found


@pytest.mark.parametrize("fill", FILLS)
def test_a_mask_does_not_drown_a_difference(fill):
    torch.manual_seed(0)
    operands = torch.randn(8, 16), torch.randn(16, 8)
    found = ax.compare(*(ax.capture(masked_logits(fill, scale), operands, autocast=False) for scale in (1.0, 1.01)))
    assert (found.verdict, found.cause) == ("differs", "logic") and found.rel_error == pytest.approx(0.01, rel=0.01)


def test_a_large_negative_gradient_is_no_mask(compare):
    def doubled_in_backward(x):
        return (2 * x - x.detach()).sum() * -1e4

    x = torch.ones(4, 8, requires_grad=True)
    found = compare(*(ax.capture(fn, x, autocast=False) for fn in (lambda x: x.sum() * -1e4, doubled_in_backward)))
    assert (found.verdict, found.cause) == ("differs", "logic"), found
