import copy
import gc
import inspect
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import all_same_bits, line_of, load_case, one
from models import build
from outcomes import repaired
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampexplore as ax
from ampexplore.diagnose.reruns import Reruns
from ampexplore.model.accuracy import CallSite

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def apart(value, reference):
    return ((value.double() - reference.double()).norm() / reference.double().norm()).item()


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8)), torch.randn(12, 16)


def test_errors_are_those_of_plain_torch():
    model, x = mlp()
    with torch.no_grad():
        with torch.autocast("cpu", torch.bfloat16):
            hidden, output = model[:2](x), model(x)
        exact_hidden, exact, last_alone = model[:2](x), model(x), model[2](hidden.float())
    table = ax.capture(model, x, dtype="bf16", mode="no_grad").accuracy()
    last, d = one(table, module="2"), output.float() - exact
    assert table.attrs["rel_error"] == pytest.approx(apart(output, exact), rel=1e-4)
    assert one(table, module="1").rel_error == pytest.approx(apart(hidden, exact_hidden), rel=1e-4)
    assert last.local_error == pytest.approx(apart(output, last_alone), rel=1e-4)
    assert last.share == pytest.approx((((output.float() - last_alone) * d).sum() / d.square().sum()).item(), rel=1e-3)
    assert last.headroom_ratio == pytest.approx(torch.finfo(torch.bfloat16).max / exact.abs().max().item(), rel=1e-5)
    assert list(table.share.abs()) == sorted(table.share.abs(), reverse=True)
    assert list(table.sort_index().call) == ["linear", "gelu", "linear"]
    assert "add up to 1.00, so they can be trusted" in " ".join(repr(table).split())


@pytest.mark.parametrize(
    "name, settings",
    [
        ("gpt2", {"dtype": "bf16"}),
        ("gpt2", {"dtype": "fp16", "rules": "cuda"}),
        ("llama", {"dtype": "bf16", "mode": "inference"}),
        ("t5", {"dtype": "fp16", "rules": "cuda", "mode": "no_grad"}),
    ],
)
def test_shares_add_up_in_transformers_with_dropout(name, settings):
    run = ax.capture(*build(name), **settings)
    table = run.accuracy()
    assert table.attrs["rel_error"] < 0.02
    assert table.share.sum() == pytest.approx(1, abs=0.02)
    calls = run.table().set_index("id").call
    assert all(set(calls[list(row.nodes)]) == {row.call} for row in table.itertuples())


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x * 2.1).tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@torch.library.custom_op("accuracy_test::cubed", mutates_args=())
def cubed(x: torch.Tensor) -> torch.Tensor:
    return x**3


def through_no_grad(h):
    with torch.no_grad():
        return h.detach().sin() * 1.3


def through_views_and_writes(h):
    cache = torch.zeros(3, *h.shape, dtype=h.dtype)
    for step in range(3):
        cache[step] = h * (step + 0.7)
    cache[2].mul_(1.1).add_(cache[0])
    h[:, ::2] += 0.3
    h[h > 1] = 1
    return F.relu(cache.sum(0) + h[:1].expand_as(h), inplace=True)


def through_own_regions(h):
    with torch.autocast("cpu", enabled=False):
        wide = h.float() @ h.float().T
    with torch.autocast("cpu", torch.float16):
        return wide @ h.half().float()


WAYS = {
    "no_grad": through_no_grad,
    "writes": through_views_and_writes,
    "regions": through_own_regions,
    "function": Doubled.apply,
    "checkpoint": lambda h: checkpoint(lambda h: F.dropout(h, 0.3).sigmoid(), h, use_reentrant=False),
    "reentrant": lambda h: checkpoint(lambda h: F.dropout(h, 0.3).sigmoid(), h, use_reentrant=True),
    "noise": lambda h: h + torch.randn_like(h) + torch.empty_like(h).uniform_(),
    "native_dropout": lambda h: torch.native_dropout(h, 0.5, True)[0],
    "complex": lambda h: torch.view_as_real(torch.view_as_complex(h.float().view(8, -1, 2)).conj() * (1 + 2j)),
    "windows": lambda h: h.unfold(1, 4, 1).mean(-1),
    "out": lambda h: torch.add(h.detach(), 0.1, out=torch.empty_like(h)),
    "item": lambda h: h.float().square().sum().item(),
    "several": lambda h: {"top": h.sort(-1).values, "rest": (h.T * 3, h.argmax())},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("mode", ["train", "inference"])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_shares_follow_the_error_through(way, mode):
    layer, x = nn.Linear(16, 16), torch.randn(8, 16)
    table = ax.capture(lambda x: WAYS[way](layer(x)), x, dtype="bf16", mode=mode).accuracy()
    assert 0 < table.attrs["rel_error"] < 0.02
    assert table.attrs["share_sum"] == pytest.approx(1, abs=0.05)
    assert abs(one(table, call="linear").share) > 0.01
    assert (table.attrs["grad_error"] or 0) < 0.05


def test_a_write_into_an_input_is_measured_and_undone():
    def update(state, x):
        return state.addcmul_(x, x).exp()

    state, x = torch.randn(64).bfloat16(), torch.randn(64).bfloat16()
    before = state.clone()
    table = ax.capture(update, (state, x), mode="no_grad").accuracy()
    assert one(table, call="addcmul_").local_error == pytest.approx(
        apart(before.addcmul(x, x), before.float().addcmul(x.float(), x.float())), rel=1e-4
    )
    assert table.attrs["share_sum"] == pytest.approx(1, abs=0.02)
    assert torch.equal(state, before)


def test_a_call_with_no_derivative_is_named():
    table = ax.capture(lambda x: cubed(x @ x), torch.randn(8, 8), mode="no_grad").accuracy()
    assert any("accuracy_test.cubed" in note and "could not be repeated" in note for note in table.attrs["notes"])


@pytest.mark.parametrize("name", ["rotary_float_undone", "timestep_cast", "rms_sum_of_squares", "running_loss_total"])
def test_the_top_share_is_on_a_culprit_line(name):
    case = load_case(name)
    table = ax.capture(*case.build(), **case.SETTINGS).accuracy()
    top = table.iloc[0]
    assert top.share == table.share.max() == table.share.abs().max() == pytest.approx(1, abs=0.05)
    assert "# culprit" in inspect.getsource(case).splitlines()[top.line - 1]
    assert top.confirmed == (name != "running_loss_total")


def test_half_weights_are_widened_for_the_reference_and_left_alone():
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 8)).bfloat16()
    x, loss = torch.randn(12, 16).bfloat16(), lambda output: output.square().sum()
    half, wide, state = copy.deepcopy(model), copy.deepcopy(model).float(), copy.deepcopy(model.state_dict())
    loss(output := half(x)).backward()
    loss(exact := wide(x.float())).backward()
    addresses = [p.data_ptr() for p in model.parameters()]
    run = ax.capture(model, x, autocast=False, loss=loss)
    assert run.accuracy().attrs["rel_error"] == pytest.approx(apart(output, exact), rel=1e-4)
    found = one(run.gradient_errors(), name="3.weight")
    assert found.rel_error == pytest.approx(apart(half[3].weight.grad, wide[3].weight.grad), rel=1e-3)
    assert all_same_bits(dict(model.state_dict()), dict(state))
    assert [p.data_ptr() for p in model.parameters()] == addresses
    assert all(p.grad is None for p in model.parameters())


def test_a_custom_function_gets_widened_weights():
    weight = torch.randn(64).bfloat16().requires_grad_()
    run = ax.capture(lambda w: (Doubled.apply(w).float() * 1.001).sum(), weight, autocast=False)
    assert run.gradient_errors().rel_error[0] == pytest.approx(0.001 / 1.001, rel=1e-3)


def test_a_gradient_that_is_truly_zero_is_no_alarm():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(3))

        def forward(self, x):
            return ((self.q(x) @ self.k(x).T).softmax(-1) @ self.v(x)).float().square().mean()

    table = ax.capture(Attention(), torch.randn(12, 16), dtype="bf16").gradient_errors()
    assert list(table[table.near_zero].name) == ["k.bias"]
    assert table.rel_error.max() < 0.05


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("calls_backward", [False, True])
def test_gradients_that_are_nearly_all_noise_are_no_alarm(dtype, calls_backward):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16), nn.LayerNorm(16))
    x, exact = torch.randn(8, 16), copy.deepcopy(model).double()
    exact(x.double()).sum().backward()
    zero = {name for name, parameter in exact.named_parameters() if parameter.grad.abs().max() < 1e-12}
    assert len(zero) == 4

    if calls_backward:
        run = ax.capture(lambda x: model(x).sum().backward(), x, dtype=dtype)
    else:
        run = ax.capture(model, x, dtype=dtype, loss=torch.sum)
    table = run.gradient_errors()
    assert set(table[table.near_zero].name) == zero
    assert table.rel_error.max() < 0.05


@pytest.mark.parametrize(("dtype", "rules"), [("bf16", "cpu"), ("bf16", "cuda"), ("fp16", "cuda")])
@pytest.mark.parametrize("width", [10, 300])
@pytest.mark.parametrize("ending", [lambda n: nn.Softmax(-1), lambda n: nn.LayerNorm(n, elementwise_affine=False)])
def test_the_gradients_of_a_constant_loss_are_not_compared(ending, width, dtype, rules, tmp_path):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, width), ending(width))
    x, exact = torch.randn(64, 16), copy.deepcopy(model).double()
    exact(x.double()).sum().backward()
    assert max(parameter.grad.abs().max() for parameter in exact.parameters()) < 1e-10

    run = ax.capture(model, x, dtype=dtype, rules=rules, loss=lambda y: y.float().sum())
    repair, result = repaired(run)
    assert (repair.ok, len(repair.sites), repair.grad_error) == (True, 0, None)
    assert result.has_only_noise
    run.gradient_errors()
    run.save(tmp_path / "run.ampx")
    table = ax.load(tmp_path / "run.ampx").gradient_errors()
    assert list(table.near_zero) == list(table.rel_error.isna()) == [True] * 4
    assert table.attrs["grad_error"] is table.attrs["loss_scales"] is None
    assert any("zero but for rounding" in note for note in table.attrs["notes"])


def test_a_finite_gradient_beside_an_exact_zero_is_not_called_inf():
    weight = nn.Parameter(torch.tensor([[1.001, -1.002]]))

    def step(x):
        F.linear(x, weight).add(0.0005).relu().sum().backward()  # Bfloat16 rounds the -0.001 to 0.

    table = ax.capture(step, torch.ones(1, 2), dtype="bf16").gradient_errors()
    assert list(table.norm) == [0.0]
    assert table.rel_error.isna().all()
    assert not any("are inf or NaN" in note for note in table.attrs["notes"])


def test_exact_zeros_are_no_measure_for_the_other_gradients():
    weights = nn.ParameterList(torch.tensor([[1.001, -1.002]]) for _ in range(3))
    offset = nn.Parameter(torch.zeros(2))

    def step(x):
        dead = sum(F.linear(x, weight).add(0.0005).relu().sum() for weight in weights)
        (dead + 100 * offset.sum()).backward()

    table = ax.capture(step, torch.ones(1, 2), dtype="bf16").gradient_errors()
    assert list(table.near_zero) == [True] * 3 + [False]
    assert list(table.rel_error) == pytest.approx([1 / 100] * 3 + [0])


def test_an_overflow_under_a_constant_loss_is_still_repaired():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 10), nn.LayerNorm(10, elementwise_affine=False))
    nn.init.normal_(model[1].weight, std=3e4 / 4)
    x = 10 * torch.randn(8, 16)
    assert model[:2](x).abs().max() > 65504

    repair = ax.capture(model, x, dtype="fp16", rules="cuda", loss=lambda y: y.float().sum()).repair()
    assert repair.ok
    assert [site.module for site in repair.sites] == ["1"]


@pytest.mark.parametrize("checkpoints", [0, 80])
def test_gradients_that_are_nearly_all_tiny_but_true_are_judged(checkpoints):
    body, head = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)), nn.Linear(16, 4)

    def step(x):
        x = x + 1e-9 * body(x).float()
        for _ in range(checkpoints):
            x = checkpoint(torch.neg, x, use_reentrant=True)
        head(x).float().square().mean().backward()

    table = ax.capture(step, torch.randn(8, 16), dtype="fp16").gradient_errors()
    assert not table.near_zero.any()
    assert list(table.rel_error > 0.99) == [True] * 4 + [False] * 2  # Float16 ends at 6e-8.


def test_gradients_leave_out_what_earlier_steps_left():
    model, x = mlp()

    def step(x):
        model(x).square().mean().backward()

    fresh = ax.capture(step, x, dtype="bf16").gradient_errors()
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, 100)
    assert ax.capture(step, x, dtype="bf16").gradient_errors().equals(fresh)
    assert 0 < fresh.rel_error.max() < 0.02
    assert all((parameter.grad == 100).all() for parameter in model.parameters())


def test_flushed_share_and_loss_scales_hold_in_plain_torch():
    model, x = mlp()

    def gradients(scale, autocast=True):
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            output = model(x)
        return [g / scale for g in torch.autograd.grad(loss(output) * scale, list(model.parameters()))]

    def loss(output):
        return output.float().square().sum() * 5e-8

    run = ax.capture(model, x, dtype="fp16", loss=loss)
    mixed, exact = gradients(1)[0], gradients(1, autocast=False)[0]
    flushed = (exact[(mixed == 0) | (exact.abs() <= 2**-25)].norm() / exact.norm()).item()
    assert one(run.gradient_errors(), name="0.weight").flushed == pytest.approx(flushed, rel=1e-3) and flushed > 0.1
    assert one(run.accuracy(), module="0").grad_flushed > 0.5
    low, high = run.accuracy().attrs["loss_scales"]
    assert max(apart(gradients(scale)[0], exact) for scale in (low, high)) < 0.02
    assert apart(gradients(low / 16)[0], exact) > 0.02
    assert not all(g.isfinite().all() for g in gradients(high * 2))


def test_a_made_up_loss_has_no_scales_and_does_not_underflow():
    run = ax.capture(nn.Linear(4, 512), torch.randn(4096, 4), dtype="fp16", rules="cuda")
    table = run.accuracy()
    assert table.attrs["loss_scales"] is None and table.attrs["grad_error"] < 0.002


def test_headroom_names_the_overflow_behind_the_first():
    def twice(x, w):
        first = x @ w
        return (first / 500) @ w

    x, w = torch.full((2, 4), 100.0), torch.full((4, 4), 200.0)
    table = ax.capture(twice, (x, w), dtype="fp16", mode="no_grad").accuracy()
    assert sorted(table[table.call == "matmul"].headroom_ratio) == pytest.approx([65504 / 128000, 65504 / 80000])
    assert table.headroom_bits.min() == pytest.approx(math.log2(table.headroom_ratio.min()))
    assert table.iloc[0].line == line_of(twice, "first = ") and table.share.isna().all()
    assert table.attrs["rel_error"] == math.inf


def test_masks_are_neither_errors_nor_ranges():
    def attend(x):
        scores = x @ x.T
        scores = scores.masked_fill(torch.ones(8, 8).triu(1) > 0, torch.finfo(scores.dtype).min)
        return scores.softmax(-1) @ x, scores

    table = ax.capture(attend, torch.randn(8, 4), dtype="fp16", mode="no_grad").accuracy()
    assert table.rel_error.max() < 0.002 and table.headroom_ratio.min() > 1000
    assert table.attrs["share_sum"] == pytest.approx(1, abs=0.02)


def test_says_where_the_runs_part():
    def branch(x, w):
        y = x @ w
        if y.sum() > 1:
            return y.exp()
        return y.cos()

    table = ax.capture(branch, (torch.tensor([[1.001]]), torch.ones(1, 1)), dtype="bf16", mode="no_grad").accuracy()
    assert table.attrs["parted_at"].line == line_of(branch, "if y.sum()")
    notes = " ".join(table.attrs["notes"])
    assert "the mixed run goes on to cos" in notes and "the float32 run goes on to exp" in notes
    assert math.isnan(one(table, call="cos").rel_error)


def test_a_flipped_choice_is_traced_to_the_scores():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts = nn.Linear(16, 4), nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

        def forward(self, x):
            choice, output = self.router(x).argmax(-1), torch.zeros_like(x)
            for number, expert in enumerate(self.experts):
                output[choice == number] = expert(x[choice == number]).float()
            return output

    run = ax.capture(Experts(), torch.randn(4000, 16), dtype="bf16", mode="no_grad")
    table = run.accuracy()
    assert table.iloc[0].module == "router" and table.iloc[0].share > 0.9
    assert "first choose differently at argmax" in " ".join(table.attrs["notes"])
    fix = run.repair(0.01)
    assert [site.module for site in fix.sites] == ["router"] and fix.runs <= 13


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_one_call():
    model, x = mlp()
    run = ax.capture(torch.jit.script(model), x, dtype="bf16", mode="no_grad")
    table = run.accuracy()
    assert table.attrs["rel_error"] == pytest.approx(apart(run.output, model(x)), rel=1e-3)
    assert list(table.share) == pytest.approx([1], abs=1e-3) and table.iloc[0].nodes


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_says_when_the_reference_is_not_all_float32():
    model, x = mlp()
    scripted = torch.jit.script(model.bfloat16()[0])

    @torch.jit.script
    def rounded(x: torch.Tensor):
        return x.to(torch.bfloat16).sin()

    assert "aten.sin.default" in ax.capture(rounded, x, mode="no_grad").accuracy().attrs["notes"][0]
    assert "float32 run" in ax.capture(scripted, x.bfloat16(), mode="no_grad").accuracy().attrs["notes"][0]


def test_after_a_crash_what_ran_is_measured():
    case = load_case("island_without_upcast")
    table = ax.capture(*case.build(), **case.SETTINGS).accuracy()
    assert 0 < one(table, module="body").rel_error < 0.01
    assert table.attrs["notes"][0].startswith("The mixed run raises RuntimeError")


def test_says_when_float32_is_bad_too():
    table = ax.capture(lambda x: (x @ x - 100).log(), torch.randn(4, 4), mode="no_grad").accuracy()
    assert table.attrs["notes"][0] == "The float32 run is bad too: it has inf or NaN in output."


def test_code_written_for_cuda():
    def step(x, w):
        with torch.autocast("cuda", torch.float16):
            return (x.cuda() @ w.to("cuda", torch.float16)).softmax(-1)

    run = ax.capture(step, (torch.randn(8, 8), torch.randn(8, 8)), rules="cuda", autocast=False, mode="no_grad")
    table = run.accuracy()
    assert table.attrs["share_sum"] == pytest.approx(1, abs=0.02) and one(table, call="to").local_error > 0


def test_measuring_changes_nothing():
    model, args, _ = build("conv_net")
    run = ax.capture(model, args, dtype="bf16")
    state, rng = copy.deepcopy(dict(model.state_dict())), torch.get_rng_state()
    with torch.autocast("cpu", torch.float16), torch.inference_mode():
        table = run.accuracy()
    assert all_same_bits(dict(model.state_dict()), state) and torch.equal(torch.get_rng_state(), rng)
    assert table.equals(ax.Capture(run._captured.again()).accuracy())
    assert all(p.grad is None and not p._backward_hooks for p in model.parameters())


def test_no_activation_or_gradient_is_kept():
    model, x = mlp()
    seen = []

    def watched(x):
        output = model(x) * 1e5
        seen.append(weakref.ref(output.untyped_storage()))
        output.register_hook(lambda gradient: seen.append(weakref.ref(gradient.untyped_storage())))
        return output.sum()

    run = ax.capture(watched, x, dtype="fp16")
    results = run.accuracy(), run.repair()
    gc.collect()
    assert results[1].ok and len(seen) > 10 and not any(ref() for ref in seen)


def test_is_saved_and_needs_fresh_values(tmp_path):
    model, x = mlp()
    run = ax.capture(model, x, dtype="fp16", loss=torch.sum)
    table = run.accuracy()
    loaded = ax.load(run.save(tmp_path / "run.ampx"))
    assert loaded.accuracy().equals(table) and loaded.accuracy().attrs == table.attrs
    x.add_(1)
    with pytest.raises(ax.StaleCapture):
        run.accuracy()
    with pytest.raises(ValueError, match="mode='train'"):
        ax.capture(model, x, mode="no_grad").gradient_errors()


def test_notes_stay_text():
    model = nn.Sequential()
    model.add_module("<b>", nn.Linear(4, 4))
    html = ax.capture(model, torch.randn(4, 4)).accuracy()._repr_html_()
    notes, _, table = html.partition("<table")
    assert "<b>" not in html and "that of &lt;b&gt;." in notes and "<td>&lt;b&gt;</td>" in table


@pytest.mark.slow
def test_gpt2_in_bfloat16(pretrained_gpt2):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(pretrained_gpt2)
    text = "The quick brown fox jumps over the lazy dog, and then it goes home to sleep."
    ids = AutoTokenizer.from_pretrained(pretrained_gpt2)(text, return_tensors="pt").input_ids
    run = ax.capture(lambda ids: model(ids).logits, ids, dtype="bf16", mode="no_grad")
    table = run.accuracy()
    assert table.share.sum() == pytest.approx(1, abs=0.05) and not table.confirmed.any()
    with torch.no_grad():
        exact = {"output": model(ids).logits}
    top = CallSite(*table.iloc[0][["module", "call", "file", "line"]])
    runs = Reruns(run._captured.program, run._captured.recording, print)
    assert apart(runs.run("", runs.plan([top])).outputs["output"], exact["output"]) < 0.95 * apart(
        run.output, exact["output"]
    )

    fix = ax.capture(model.train(), ids, {"labels": ids}, dtype="bf16").repair()
    assert fix.ok and fix.sites == [] and fix.grad_error > 0
