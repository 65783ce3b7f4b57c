"""A comparison judges each result by itself: outputs, gradients and changes of state. Figures are plain torch's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import line_of
from torch import nn

import ampexplore as ax


def apart(x, y):
    return ((x.double() - y.double()).norm() / x.double().norm()).item()


def both(f, g, *args, **settings):
    return [ax.capture(fn, args, mode="no_grad", **settings) for fn in (f, g)]


def test_the_error_is_that_of_the_worst_output():
    x = torch.randn(8, 8)
    found = ax.compare(*both(lambda x: (x * 1e4, x * 2), lambda x: (x * 1e4, x * 2.2), x))
    assert found.cause == "logic" and found.rel_error == pytest.approx(0.1, rel=1e-4)


def test_many_outputs_are_paired_by_their_numbers_under_other_names():
    def listed(x):
        return [x * factor for factor in range(1, 40)]

    def named(x):
        return {f"times {factor}": x * factor for factor in range(39, 0, -1)}

    assert ax.compare(*both(listed, named, torch.randn(4, 8))).verdict == "identical"


def test_another_eps_is_found_although_it_fades(compare):
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64))
    other, x = copy.deepcopy(model), torch.randn(24, 64) * 1.5
    other[0].eps = 1e-6
    assert apart(x + model(x) / 2, x + other(x) / 2) < 1e-6
    found = compare(*both(lambda x: x + model(x) / 2, lambda x: x + other(x) / 2, x))
    assert (found.cause, found.places[0].module) == ("logic", "0"), found
    assert found._found.arguments == {"eps": ("1e-05", "1e-06")}


def test_an_argument_counts_however_little_it_does_and_a_constants_last_digits_do_not():
    x = torch.randn(24, 64) * 4
    found = ax.compare(*both(nn.LayerNorm(64), nn.LayerNorm(64, eps=1e-6), x))
    assert found.cause == "logic" and list(found._found.arguments) == ["eps"]
    assert ax.compare(*both(lambda x: x * 0.5**0.5, lambda x: x * 0.7071068, x)).verdict != "differs"


@pytest.mark.parametrize("is_reset", [True, False])
def test_a_factor_that_has_moved_among_half_precision_weights_is_rounding(is_reset):
    model = nn.Sequential(nn.Linear(24, 48), nn.LayerNorm(48), nn.Linear(48, 8)).bfloat16()
    nn.init.uniform_(model[1].weight, 0.5, 1.5)
    folded = copy.deepcopy(model)
    folded[2].weight.data *= folded[1].weight
    if is_reset:
        nn.init.ones_(folded[1].weight)
    found = ax.compare(*both(model, folded, torch.randn(8, 24).bfloat16(), autocast=False))
    assert (found.verdict, found.cause) == (("rounding", None) if is_reset else ("differs", "weights")), found


def test_shards_of_an_embedding_that_are_not_masked_differ_where_they_are_summed():
    embed, head, ids = nn.Embedding(40, 24), nn.Linear(24, 8), torch.randint(40, (12,))

    def sharded(ids):
        parts = [F.embedding((ids - 20 * rank).clamp(0, 19), part) for rank, part in enumerate(embed.weight.chunk(2))]
        total = parts[0] + parts[1]
        return head(total)

    found = ax.compare(*both(lambda ids: head(embed(ids)), sharded, ids))
    assert found.cause == "logic" and found.places[1].line <= line_of(sharded, "total =")


@pytest.mark.parametrize("fill", [-torch.inf, -1e9, torch.nan])
def test_a_mask_or_nan_on_one_side_is_no_zero(compare, fill):
    def filled(x):
        return x.masked_fill(torch.arange(10) >= 7, fill)

    found = compare(*both(filled, lambda x: x * (torch.arange(10) < 7), torch.randn(4, 10)))
    assert (found.cause, found.places[0].line) == ("logic", line_of(filled, "masked_fill")), found


@pytest.mark.parametrize("shape", [(12, 16), (192,)])
def test_nan_on_both_sides_hides_nothing_else(compare, shape):
    def scaled_by(factor):
        return lambda x: (x * factor).tanh()

    x = torch.randn(shape)
    x[-1] = torch.nan
    assert compare(*both(scaled_by(1), scaled_by(3), x)).cause == "logic"
    assert compare(*both(scaled_by(1), scaled_by(1), x)).verdict == "identical"


def test_an_overflow_to_a_round_number_is_no_mask(compare):
    x, w = torch.full((4, 16), 100.0), torch.randn(16, 8)
    w[:, 0] = -62.5
    a, b = (ax.capture(torch.mm, (x, w), mode="no_grad", **how) for how in ({"autocast": False}, {"dtype": "fp16"}))
    assert a.output.isfinite().all() and b.output.isneginf().any()
    found = compare(a, b)
    assert (found.cause, found.places[0].side) == ("precision", "b")


def test_an_output_that_is_cut_short_differs_and_a_padded_one_says_so():
    model, x = nn.Linear(16, 16), torch.randn(2, 6, 16)
    found = ax.compare(*both(model, lambda x: model(x)[:, :1], x))
    assert (found.verdict, found.cause, found.rel_error) == ("differs", "logic", torch.inf)
    found = ax.compare(*(ax.capture(model, batch, mode="no_grad") for batch in (x, x[:1])))
    assert found.verdict != "differs" and "the shape [2, 6, 16] in a and [1, 6, 16] in b" in found.notes[0]


def test_recorded_steps_with_other_rates_differ_at_the_step():
    first, x = nn.Linear(16, 4), torch.randn(8, 16)

    def step(rate):
        model = copy.deepcopy(first)
        optimizer = torch.optim.SGD(model.parameters(), rate)
        with ax.record(replay=True) as run:
            model(x).square().mean().backward()
            optimizer.step()
        return run, model.weight - first.weight

    (a, small), (b, large) = step(0.1), step(10.0)
    found = ax.compare(a, b)
    assert (found.cause, found.places[0].line) == ("logic", line_of(step, "optimizer.step")), found
    assert found._found.arguments == {"lr": ("0.1", "10.0")}
    gaps = found.table().set_index("name").gap
    assert gaps["the change of weight"] == pytest.approx(apart(small, large), rel=1e-3)
    assert ax.compare(a, step(0.1)[0]).verdict == "identical"


def test_one_element_of_a_large_buffer_counts(compare):
    class Counting(nn.Linear):
        def forward(self, x, slot):
            self.seen[slot] += 1
            return super().forward(x)

    model, x = Counting(8, 8), torch.randn(4, 8)
    model.register_buffer("seen", torch.zeros(100_000))
    found = compare(*both(lambda x: model(x, 70_001), lambda x: model(x, 70_002), x))
    assert (found.cause, found.places[0].line) == ("logic", line_of(Counting.forward, "self.seen")), found
    assert not model.seen.any()


def test_a_function_that_takes_a_half_precision_leaf_is_followed():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * 2)

    x = torch.randn(4, 8).bfloat16().requires_grad_()
    a, b = (ax.capture(fn, (x,), autocast=False) for fn in (lambda x: Twice.apply(x), lambda x: x * 2))
    found = ax.compare(a, b)
    assert (found.verdict, found.grad_error) == ("identical", 0)


def test_a_difference_within_vmap_has_its_line():
    model, x = nn.Sequential(nn.Linear(16, 8), nn.GELU()), torch.randn(5, 6, 16)

    def weighed(x):
        hidden = model(x)
        chances = hidden.softmax(1)
        return chances * hidden

    found = ax.compare(ax.capture(weighed, x), ax.capture(lambda x: torch.vmap(weighed)(x), x))
    assert [place.line for place in found.places] == [line_of(weighed, "softmax")] * 2
    found = ax.compare(ax.capture(model, x), ax.capture(lambda x: torch.vmap(model, 1, 1)(x), x))
    assert found.verdict != "differs" and found.grad_error < 0.02


def test_compiled_gradients_that_are_8_percent_off_differ():
    class Off(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: g * 1.08 if g.dtype == torch.bfloat16 else g)

    model, x = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)), torch.randn(8, 32)
    compiled = torch.compile(model, backend=lambda graph, _: lambda *args: tuple(map(Off.apply, graph(*args))))
    found = ax.compare(ax.capture(model, x), ax.capture(compiled, x))
    assert found.cause == "compiler" and found.grad_error == pytest.approx(0.08, abs=0.005)


def test_a_backend_that_spoils_only_running_statistics_is_blamed():
    def hasty(graph, _):
        for node in graph.graph.find_nodes(op="call_function", target=F.batch_norm):
            node.args = (*node.args[:6], 0.5, *node.args[7:])
        graph.recompile()
        return graph.forward

    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16))
    found = ax.compare(*both(model, torch.compile(model, backend=hasty), torch.randn(12, 8)))
    assert (found.cause, found.places[0].call) == ("compiler", "batch_norm")
    gaps = found.table().set_index("name").gap
    assert gaps["output"] == 0 and gaps["the change of 1.running_mean"] == pytest.approx(0.5 / 0.1 - 1, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("other", ["float16", "float32", "compiled"])
def test_a_healthy_step_of_adam_is_no_difference(other, seed):
    """ReLU and pooling flip, and a bias before a norm has a gradient that is all noise."""

    def captured(how):
        torch.manual_seed(seed)
        stages = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(200, 4)]
        model, x, labels = nn.Sequential(*stages), torch.randn(8, 3, 12, 12), torch.randint(4, (8,))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        forward = torch.compile(model, backend="aot_eager_decomp_partition") if how == "compiled" else model

        def step(x):
            logits = forward(x)
            F.cross_entropy(logits, labels).backward()
            optimizer.step()
            return logits.detach(), logits.argmax(-1)

        return ax.capture(step, x, dtype="float16" if how == "float16" else "bfloat16", autocast=how != "float32")

    found = ax.compare(captured("bfloat16"), captured(other))
    assert found.verdict != "differs", found
