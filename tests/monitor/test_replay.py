"""`record(replay=True)`, and `watch` for spikes and for serving."""

import copy
import types

import pytest
import torch
from helpers import line_of
from programs import alarms
from steps import mlp
from torch import nn

import ampexplore as ax


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.drop = mlp(), nn.BatchNorm1d(2), nn.Dropout(0.2)

    def forward(self, x):
        y = self.body(x)
        self.balance = y.float().mean().square()
        return self.drop(self.norm(y))


def test_a_block_runs_again_from_its_own_moment_and_changes_nothing():
    model, scaler = Routed(), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer, average = torch.optim.AdamW(model.parameters(), 0.05), torch.zeros(2)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def step(model, batches, dtype=torch.bfloat16):
        for x in batches:
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = (model(x).float() - 1).square().mean() + model.balance
            scaler.scale(loss).backward()

    def whole_step(batches):
        step(model, batches)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        schedule.step()
        average.lerp_(model.norm.bias.detach(), 0.1)

    whole_step(torch.randn(2, 16, 8))
    batches, model.balance = torch.randn(2, 16, 8), None
    twins, state = [copy.deepcopy(model) for _ in range(2)], torch.get_rng_state()
    with ax.record(replay=True) as run:
        whole_step(batches)
    for twin, dtype in zip(twins, (torch.bfloat16, None), strict=True):
        torch.set_rng_state(state)
        step(twin, batches, dtype)
    mixed, exact = (torch.cat([p.grad.flatten() for p in twin.parameters()]) for twin in twins)
    whole_step(batches.normal_())
    now = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], average, torch.get_rng_state()])
    assert run.accuracy().attrs["grad_error"] == pytest.approx(((mixed - exact).norm() / exact.norm()).item(), rel=1e-3)
    assert not alarms(run.diagnose())
    assert "change" in {deviation.kind for deviation in run._captured.recording.diagnosis.mixed.deviations}
    after = [model.state_dict(), optimizer.state_dict()["state"], average, torch.get_rng_state()]
    torch.testing.assert_close(after, now, rtol=0, atol=0)
    assert run.stages == ("eager",) and optimizer.param_groups[0]["lr"] == 0.05 / 8


def test_without_replay_the_way_to_get_one_is_named():
    with ax.record() as run:
        torch.ones(2).exp()
    with pytest.raises(RuntimeError, match="replay=True"):
        run.accuracy()


def test_a_copy_that_will_not_fit_is_refused_and_the_findings_stay(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(available=100))
    model = nn.Linear(64, 64).bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    with ax.record(replay=True) as run:
        model(torch.randn(4, 64).bfloat16()).float().sum().backward()
        optimizer.step()
    assert run.diagnose()[0].check == "update-rounds-away" and "share of the host is 80 B" in " ".join(run.notes())
    with pytest.raises(RuntimeError, match="copy of the weights"):
        run.repair()


def test_a_guard_captures_a_spike():
    model = nn.Linear(4, 1)
    guard = ax.watch(lambda x: model(x).square().mean() + 1, spike=20)
    with pytest.warns(RuntimeWarning, match="times its recent median at step 8"):
        for step in range(10):
            guard(torch.ones(8, 4) * (100 if step == 8 else 1)).backward()
    assert guard.capture.output.item() == (model(torch.full((8, 4), 100.0)).square().mean() + 1).item()


def test_a_guard_for_serving_keeps_the_least_headroom_and_catches_an_overflow():
    def serve(x):
        return (model(x) * 100).tanh() + model(x) * 100

    model = nn.Linear(1, 1, bias=False).half()
    nn.init.ones_(model.weight)
    guard, untold = ax.watch(serve, inference=True), ax.watch(serve, headroom_every=1)
    with torch.inference_mode():
        for size in (1, 64, 2):
            untold(x := torch.full((1,), size).half())
            guard(x)
        table = guard.headroom()
        with pytest.warns(RuntimeWarning, match="an output is inf or NaN at step 3"):
            guard(x * 500)
    assert (table.step.tolist(), table.max_abs.tolist()) == ([1], [6400])
    assert guard.capture.diagnose()[0].line == line_of(serve, "tanh")
    assert untold.headroom().empty and "inference=True" in repr(untold.headroom())


@pytest.mark.parametrize("set_to_none", [True, False])
def test_half_weights_replay_in_float32_from_the_gradients_that_the_step_found(set_to_none):
    model, x = nn.Linear(16, 16).bfloat16(), torch.randn(8, 16).bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    model(x).float().square().mean().backward()
    with ax.record(replay=True) as run:
        optimizer.zero_grad(set_to_none)
        model(x).float().square().mean().backward()
        optimizer.step()
    assert run.diagnose().complete and run.accuracy().attrs["grad_error"] < 0.01


class RoundedStraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x * 64).round() / 64

    @staticmethod
    def backward(ctx, gradient):
        return gradient


round_straight_through = RoundedStraightThrough.apply


def test_a_replay_has_the_backward_of_a_function_whose_apply_was_bound_earlier():
    def step(model, dtype):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            hidden = model(x)
        round_straight_through(hidden.float()).square().mean().backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    model, x = nn.Linear(8, 8), torch.randn(16, 8)
    mixed, exact = (step(copy.deepcopy(model), dtype) for dtype in (torch.bfloat16, None))
    bound = round_straight_through
    with ax.record(replay=True) as run:
        step(model, torch.bfloat16)
    assert run.accuracy().attrs["grad_error"] == pytest.approx(((mixed - exact).norm() / exact.norm()).item(), rel=1e-3)
    assert round_straight_through is bound
