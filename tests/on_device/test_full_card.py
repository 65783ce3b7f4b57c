"""Reruns on a card that the step nearly fills. They must give what they give with room, and leave all as it was."""

import contextlib
import copy
import gc
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
from fake_kernels import Doubling, Gate, per_sample_gradients
from torch import nn
from torch.utils.checkpoint import checkpoint
from virtual_gpu import counter

import ampexplore as ax
from ampexplore import progress
from ampexplore.diagnose import fitting
from ampexplore.runtime.memory.room import Level
from benchmarks.full_card import ANALYSES, KINDS, SPARE, Job, loses_digits

BLAMED = loses_digits.__code__.co_firstlineno + 1


@pytest.fixture(autouse=True)
def unlimited_afterwards():
    gc.collect()
    yield
    counter("capacity").value = 0


def fill_card(step, spare=SPARE):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    step()
    counter("capacity").value = int(spare * torch.cuda.max_memory_allocated())


def errors(findings):
    return [finding.line for finding in findings if finding.severity == "error"]


def slow_but(quick, pairs):
    return [pytest.param(*pair, marks=() if pair in quick else pytest.mark.slow) for pair in pairs]


@pytest.mark.parametrize("kind", slow_but({("bfloat16",), ("serving",)}, [(kind,) for kind in KINDS]))
def test_the_line_is_found_and_repaired(kind):
    job = Job.of(kind, layers={"autocast": 2, "serving": 6}.get(kind, 4), is_broken=True)
    fill_card(job.step)
    run = job.capture()
    found = run.diagnose()
    assert found.complete and [f.line for f in found if f.check == "ruinous-rounding"] == [BLAMED]
    assert run.accuracy().line.iloc[0] == BLAMED
    fix = run.repair()
    assert fix.ok and BLAMED in [site.line for site in fix.sites]


QUICK = {("autocast", "replay"), ("bfloat16", "compare"), ("lora", "sketches"), ("serving", "plan")}


@pytest.mark.parametrize(("kind", "analysis"), slow_but(QUICK, [(k, a) for k in KINDS for a in ANALYSES]))
def test_each_analysis_completes_with_waits_that_do_not_grow_with_the_model(kind, analysis):
    waits = []
    for layers in (6, 9) if kind == "serving" else (2, 5):
        counter("capacity").value = 0
        job = Job.of(kind, layers, is_broken=True)
        fill_card(job.step)
        counter("waits").value = 0
        marks = [0]
        with progress.sent_to(lambda _, marks=marks: marks.append(counter("waits").value)):
            assert ANALYSES[analysis](job)
        # Of the run with the most, since a search takes more runs on one model than on another.
        waits.append(max(later - earlier for earlier, later in pairwise([*marks, counter("waits").value])))
        del job
    assert waits[1] < waits[0] + 27  # The three further layers have as many weights.


def test_a_healthy_step_with_room_waits_little():
    run = Job.of("bfloat16", layers=6).capture()
    counter("waits").value = 0
    assert run.diagnose().complete and run.accuracy().attrs["rel_error"] < 0.02
    assert counter("waits").value < 100


def test_no_room_at_all_is_said_and_is_not_blamed_on_the_code():
    job = Job.of("bfloat16", layers=1)
    run = job.capture()
    run.output = None
    gc.collect()
    counter("capacity").value = counter("allocated").value + 20_000
    found = run.diagnose()
    said = " ".join(str(found).split())
    assert not found.complete and said.startswith("Incomplete") and "memory" in said and "Python" not in said
    fix = run.repair()
    assert not fix.ok and "memory" in fix.notes[0] and "precision" not in fix.notes[0]
    for work in (run.accuracy, lambda: ax.compare(run, run), lambda: run.what_if("fp8")):
        with pytest.raises(RuntimeError, match="not enough memory"):
            work()
    counter("capacity").value = 0
    assert run.diagnose().complete


def test_findings_that_need_no_rerun_stay_when_nothing_fits():
    run = ax.capture(lambda x: (x * 300).square(), torch.ones(64, 64, device="cuda").half() * 2, autocast=False)
    run.output = None
    gc.collect()
    counter("capacity").value = counter("allocated").value
    found = run.diagnose()
    assert found[0].check == "overflow" and not found.complete and "incomplete" in str(found).splitlines()[0]


def test_a_step_that_itself_runs_out_of_memory_is_not_run_again():
    x = torch.ones(256, 256, device="cuda")
    counter("capacity").value = counter("allocated").value + 100_000
    found = ax.capture(lambda x: x.repeat(8, 8), x).diagnose()
    assert "Memory ran out" in found[0].message and not found.complete


def test_the_ranks_of_a_host_share_its_memory(monkeypatch):
    job = Job.of("autocast", layers=2)
    fill_card(job.step)
    run, free = job.capture(), 8 * counter("capacity").value
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free))
    assert run.diagnose().complete
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "64")
    run._captured.program.history.float32_run = None
    found = run.diagnose()
    assert not found.complete and "share of the host" in " ".join(found.unchecked)


def test_serving_whose_activations_fill_the_card():
    """In float32 not even one layer's input and output fit."""
    model = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.Flatten())
    model[1].register_forward_hook(loses_digits)
    x = torch.randn(4, 8, 96, 96) / 4
    with torch.no_grad():
        exact = model.bfloat16().float()(x.bfloat16().float())
    model, x = model.to("cuda", torch.bfloat16), x.to("cuda", torch.bfloat16)
    fill_card(torch.no_grad()(lambda: model(x)))
    run = ax.capture(model, x, autocast=False, mode="no_grad")
    wanted = (run.output.cpu().float() - exact).norm() / exact.norm()
    assert run.accuracy().attrs["rel_error"] == pytest.approx(float(wanted), rel=1e-3)
    assert errors(run.diagnose()) == [BLAMED] and run.output.is_cuda


def test_two_captures_whose_outputs_do_not_both_fit_can_be_compared():
    model, x = nn.Linear(64, 2048).cuda().half(), torch.randn(1024, 64, device="cuda").half()
    fill_card(torch.no_grad()(lambda: model(x)))
    a, b = (ax.capture(model, x, autocast=False, mode="no_grad") for _ in range(2))
    assert ax.compare(a, b).verdict == "identical"
    assert a.output.is_cuda and torch.equal(a.output.cpu(), b.output)


def loses_many_digits(module, args, hidden):
    return (hidden + 256) - 256


def training(dtype, **options):
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(512, 512), nn.LayerNorm(512))))
    model[2].register_forward_hook(loses_many_digits)
    model, x = model.to("cuda", dtype), torch.randn(16, 512, device="cuda", dtype=dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, **options)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype is torch.float32):
            output = model(x)
        (output.float() * x).mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return output

    return model, optimizer, step


def state_of(model, optimizer):
    tensors = [*model.parameters(), *(weight.grad for weight in model.parameters())]
    tensors += [tensor for state in optimizer.state.values() for tensor in state.values()]
    return [(id(t), t.device, t._version, t.detach().cpu().clone()) for t in tensors]


@pytest.mark.parametrize("is_recorded", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("dtype", "options"), [(torch.float32, {"fused": True}), (torch.bfloat16, {})])
def test_a_step_with_its_update_fits_and_leaves_all_as_it_was(dtype, options, is_recorded):
    model, optimizer, step = training(dtype, **options)
    fill_card(lambda: [step(), step()])
    with ax.record(replay=True) if is_recorded else contextlib.nullcontext() as run:
        step()
    before, addresses = state_of(model, optimizer), [weight.data_ptr() for weight in model.parameters()]
    found = (run or ax.capture(step, autocast=False)).diagnose()
    assert found.complete and loses_many_digits.__code__.co_firstlineno + 1 in [finding.line for finding in found]
    counter("capacity").value = 0
    if run:
        run._captured.program.history.float32_run = None
    with_room = (run or ax.capture(step, autocast=False)).diagnose()
    assert [(f.check, f.severity, f.line) for f in found] == [(f.check, f.severity, f.line) for f in with_room]
    for then, now in zip(before, state_of(model, optimizer), strict=True):
        assert then[:3] == now[:3] and torch.equal(then[3], now[3])
    assert addresses == [weight.data_ptr() for weight in model.parameters()]


class Varied(nn.Module):
    """Tied weights, dropout, running statistics, a write into a weight, and what else each `extra` does."""

    def __init__(self, extra):
        super().__init__()
        self.embedding, self.norm, self.extra = nn.Embedding(40, 32), nn.BatchNorm1d(32), extra
        self.layer, self.average = nn.Linear(32, 32), nn.Parameter(torch.randn(32, 32) / 8, requires_grad=False)

    def forward(self, ids):
        self.average.data[:16].lerp_(self.layer.weight.detach()[:16], 0.5)
        hidden = nn.functional.dropout(self.norm(self.embedding(ids)), 0.2)
        hidden = self.extra(self.layer, hidden @ self.average.T + torch.randn(32, device=ids.device).to(hidden))
        return hidden @ self.embedding.weight.T


def noisy(layer, hidden):
    return nn.functional.dropout(layer(hidden), 0.3, inplace=True) * torch.rand_like(hidden)


def attended(layer, hidden):
    weights = layer.weight.repeat(3, 1), None, None, None, False, 0.25, layer.weight, layer.bias
    return nn.functional.multi_head_attention_forward(hidden, hidden, hidden, 32, 4, *weights)[0]


def with_penalty(layer, hidden):
    output = layer(hidden)
    return output + torch.autograd.grad(output.sin().sum(), layer.weight, create_graph=True)[0][0]


DROPOUT = nn.Sequential(nn.Dropout(0.4), nn.Tanh())
EXTRAS = {
    "plain": lambda layer, h: layer(h).relu_(),
    "checkpoint": lambda layer, h: checkpoint(lambda h: layer(h).tanh(), h, use_reentrant=False),
    "checkpointed_draws": lambda layer, h: checkpoint(noisy, layer, h, use_reentrant=False),
    "checkpointed_module": lambda layer, h: checkpoint(DROPOUT, layer(h), use_reentrant=False),
    "attention": attended,
    "reentrant": lambda layer, h: checkpoint(layer, checkpoint(layer, h, use_reentrant=True), use_reentrant=True),
    "kernels": lambda layer, h: Gate.apply(Doubling.apply(layer(h)), h + 1),
    "torch_func": lambda layer, h: torch.vmap(layer)(h) + per_sample_gradients(layer, h.detach()).mean(1) / 50,
    "penalty": with_penalty,
}


def at(level, monkeypatch):
    monkeypatch.setattr(fitting, "_first_level", lambda steps: level)


@pytest.mark.parametrize("extra", EXTRAS)
def test_every_level_measures_the_same(extra, monkeypatch):
    model, ids = Varied(EXTRAS[extra]).to("cuda", torch.bfloat16), torch.randint(40, (24,), device="cuda")
    found, before = [], {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for level in Level:
        at(level, monkeypatch)
        torch.manual_seed(1)
        run = ax.capture(model, ids, autocast=False)
        table, gradients = run.accuracy().sort_values(["line", "module", "call"]), run.gradient_errors()
        figures = [table.attrs["rel_error"], *table.share, *table.local_error, *table.rel_error]
        found.append(figures + list(gradients.sort_values("name").rel_error))
    assert 0 < found[0][0] < 0.02
    assert found[1:] == [pytest.approx(found[0], rel=0.05, abs=1e-6, nan_ok=True)] * 2
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize("level", list(Level)[1:])
@pytest.mark.parametrize(("dtype", "fused"), [(torch.float32, True), (torch.float32, False), (torch.bfloat16, False)])
def test_every_level_takes_the_update_that_plain_torch_takes(dtype, fused, level):
    def step(model, optimizer, scaler, x):
        for part in x.chunk(2):
            with torch.autocast(x.device.type, torch.float16, enabled=scaler.is_enabled()):
                scaler.scale(model(part).float().square().mean()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        return model(x).detach()

    def made(dtype, is_scaled):
        model = copy.deepcopy(start).to("cuda", dtype)
        optimizer = torch.optim.SGD(model.parameters(), 3.0, momentum=0.9, fused=fused)
        return model, optimizer, torch.amp.GradScaler(init_scale=64.0, enabled=is_scaled), x.to("cuda", dtype)

    start, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)).to(dtype), torch.randn(8, 16).to(dtype)
    run, exact = (
        ax.capture(step, made(dtype, dtype is torch.float32), autocast=False),
        step(*made(torch.float32, False)),
    )
    with mock.patch.object(fitting, "_first_level", lambda steps: level):
        error = run.accuracy().attrs["rel_error"]
    assert error == pytest.approx(float((run.output - exact).norm() / exact.norm()), rel=0.01)


@pytest.mark.parametrize("level", list(Level))
def test_every_level_sees_a_gradient_that_one_side_divides(level, monkeypatch):
    def step(x, divisor):
        model.zero_grad()
        loss = model(x).float().square().mean()
        loss.backward()
        model[0].weight.grad.div_(divisor)
        return loss.detach()

    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)).to("cuda", torch.bfloat16)
    x = torch.randn(8, 16, device="cuda").bfloat16()
    at(level, monkeypatch)
    found = ax.compare(*(ax.capture(step, (x, divisor), autocast=False) for divisor in (1, 4)))
    assert found.verdict == "differs"


def test_ctrl_c_brings_everything_back(monkeypatch):
    model, optimizer, step = training(torch.float32, fused=True)
    fill_card(lambda: [step(), step()])
    with ax.record(replay=True) as run:
        step()
    before = state_of(model, optimizer)

    def interrupt(module, args, output):
        raise KeyboardInterrupt

    model[-1].register_forward_hook(interrupt)
    at(Level.TIGHT, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        run.diagnose()
    for then, now in zip(before, state_of(model, optimizer), strict=True):
        assert then[:3] == now[:3] and torch.equal(then[3], now[3])


@pytest.mark.parametrize("level", list(Level)[1:])
def test_a_write_into_a_saved_tensor_still_raises(level, monkeypatch):
    at(level, monkeypatch)
    layer, x = nn.Linear(8, 8).cuda(), torch.randn(4, 8, device="cuda")
    (finding, *_) = ax.capture(lambda x: layer(x).tanh().mul_(2), x, dtype="float16").diagnose()
    assert "nothing to do with precision" in finding.message


@pytest.mark.parametrize("level", list(Level))
def test_masks_and_overflows_are_judged_as_on_the_host(level, monkeypatch):
    def scores(x, scale):
        return (x @ x.T * scale).masked_fill(torch.ones(16, 16, device=x.device).triu(1).bool(), -torch.inf)

    at(level, monkeypatch)
    x = torch.randn(16, 8).half()
    for scale in (1.0, 3e4):
        runs = (ax.capture(scores, (x.to(device), scale), autocast=False, mode="no_grad") for device in ("cuda", "cpu"))
        on_device, on_host = (run.accuracy().attrs["rel_error"] for run in runs)
        assert on_device == pytest.approx(on_host, rel=1e-4)


def test_nothing_needs_float64_on_the_device(tmp_path):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.1), nn.Linear(32, 32)).cuda(), torch.randn(8, 32).cuda()
    counter("doubles").value = 0
    run = ax.capture(model, x, dtype="float16")
    run.diagnose(), run.accuracy(), run.plan(["nvfp4", "fp8"], 0.1)
    ax.capture(model, x, dtype="float16").save(tmp_path / "run.ampx", sketches=True)
    ax.compare(ax.capture(model, x, autocast=False), ax.capture(lambda x: model(x) + 1e-6, x, autocast=False))
    assert counter("doubles").value == 0
    x.double()
    assert counter("doubles").value > 0
