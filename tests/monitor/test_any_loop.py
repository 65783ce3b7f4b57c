"""Loops that are put together at random from the habits of real ones."""

import random

import pytest
import torch
from helpers import all_same_bits

COUNTERS = {
    "none": "1",
    "global": "count_globally()",
    "attribute": "self.count()",
    "list": "log.append(1) or len(log)",
    "iterator": "next(ticks)",
}
GUARDS = ["pass", "continue", "break", "sys.exit(0)", "raise RuntimeError('NaN')", "opt.zero_grad(); continue"]
TESTS = ["not loss.isfinite()", "not math.isfinite(loss.item())", "torch.isnan(loss) or torch.isinf(loss)"]
SCALERS = {
    "none": ("loss.backward()", "opt.step()"),
    "a skip by hand": ("loss.backward()", "nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite() and opt.step()"),
    "GradScaler": ("scaler.scale(loss).backward()", "scaler.step(opt); scaler.update()"),
    "a scale by hand": ("(loss * scale).backward()", "scale = step_by_hand(scale)"),
}
LOOP = """
import math
calls, log, ticks = 0, [], itertools.count(1)
def count_globally():
    global calls
    calls += 1
    return calls
def step_by_hand(scale):
    if not all(weight.grad.div_(scale).isfinite().all() for weight in model.parameters()):
        return scale / 4
    opt.step()
    return scale
class Net(nn.Sequential):
    calls, should_stop = 0, False
    def count(self):
        self.calls += 1
        return self.calls
    def forward(self, x):
        return super().forward(x) * (1 + ({counter}) / 100)
model = Net(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 4))
opt = torch.optim.{optimizer}(model.parameters(), 1e-2)
scaler, scale = torch.amp.GradScaler("cpu", init_scale=2.0**18, growth_interval=3), 2.0**18
average, saved, saw_nan = [weight.detach().clone() for weight in model.parameters()], [], False
def on_signal(*_):
    saved.append([weight.detach().clone() for weight in model.parameters()])
    model.should_stop = {stops}
signal.signal(signal.SIGUSR1, on_signal)
try:
    for batch in range(1, {batches} + 1):
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(8, 8) * (1e6 if batch == {bad_batch} else 1)).float().square().mean()
        saw_nan |= batch == {bad_batch} and not math.isfinite(loss.detach().numpy())
        if {test}:
            {guard}
        {backward}
        if batch == {signal_batch}:
            signal.raise_signal(signal.SIGUSR1)
        if batch % {accumulation} == 0:
            {update}
            opt.zero_grad()
            for mean, weight in zip(average, model.parameters()) if {averages} else ():
                mean.lerp_(weight.detach(), 0.1)
        if model.should_stop:
            break
finally:
    counts = [calls, len(log), next(ticks), model.calls, batch, scale, scaler.get_scale()]
    state = [model.state_dict(), opt.state_dict()["state"], average, saved, counts, torch.rand(2)]
    torch.save((state, saw_nan), "state.pt")
"""


def loop_for(seed):
    """Its source, and the options to run it with."""
    draw = random.Random(seed)
    accumulation = draw.choice([1, 1, 2, 3])
    backward, update = draw.choice(list(SCALERS.values()))
    batches = 6 * accumulation
    source = LOOP.format(
        counter=draw.choice(list(COUNTERS.values())),
        optimizer=draw.choice(["SGD", "Adam"]),
        test=draw.choice(TESTS),
        guard=draw.choice(GUARDS),
        backward=backward,
        update=update,
        accumulation=accumulation,
        batches=batches,
        bad_batch=draw.choice([None, draw.randint(1, batches)]),
        signal_batch=draw.choice([None, draw.randint(1, batches)]),
        stops=draw.random() < 0.3,
        averages=draw.random() < 0.5,
    )
    return source, ["--watch"] if draw.random() < 0.75 else ["--diagnose"]


SEEDS = [pytest.param(seed, marks=() if seed in (1, 3, 4, 5) else pytest.mark.slow) for seed in range(120)]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_weights_are_the_plain_runs_and_a_nan_is_never_passed_over(script, seed):
    source, words = loop_for(seed)
    try:
        script.write(source).run_plainly()
    except (SystemExit, RuntimeError) as ending:
        assert str(ending) in ("0", "NaN")
    expected, saw_nan = torch.load("state.pt")
    said = script.run(*words)
    assert all_same_bits(torch.load("state.pt")[0], expected)
    if words == ["--watch"]:
        assert said.status == 1 if saw_nan else said.status in (0, 2), said.text
        assert saw_nan or said.complete or "next(ticks)) /" in source
