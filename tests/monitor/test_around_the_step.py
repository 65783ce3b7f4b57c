"""`--watch` judges what a loop does around its backward pass and its update, and says no more than it has measured."""

import re
from pathlib import Path

import pytest
import torch

from ampexplore.monitor.step import Symptom

slow = pytest.mark.slow

MODEL = """
model = nn.Linear(8, 1)
opt = torch.optim.SGD(model.parameters(), 1e-2)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19)
def half_loss():
    with torch.autocast("cpu", torch.float16):
        return model(torch.randn(8, 8)).float().square().mean()
"""
SCALED = """
for step in range(STEPS):
    opt.zero_grad()
    scaler.scale(half_loss()).backward()
    if not all(weight.grad.isfinite().all() for weight in model.parameters()):
        print("skipped", step + 1)
    scaler.step(opt)
    scaler.update()
"""
LOG = "def log(*_):\n    with open('log', 'a') as file:\n        file.write('x')\n"
LOGGERS = {
    "a weight's hook": LOG + "model.bias.register_hook(log)",
    "a module's hook": LOG + "model.register_forward_hook(log)",
    "a function": LOG + "model.forward = lambda x: log() or nn.Linear.forward(model, x)",
    "a library's object": """
    import csv
    class Net(nn.Linear):
        def forward(self, x):
            self.table.writerow("x")
            return super().forward(x)
    model.__class__, model.table = Net, csv.writer(open("log", "w", buffering=1))
    """,
}


@pytest.mark.parametrize("logger", LOGGERS)
def test_a_search_for_a_scale_is_not_replayed_where_that_might_leave_a_trace(script, watched, logger):
    said = script.write(MODEL, LOGGERS[logger], "\nSTEPS = 12", SCALED).run("--watch")
    assert (said.status, Path("log").read_text().count("x")) == (0, 12)
    skipped = re.findall(r"skipped (\d+)", said.log)
    assert len(skipped) > 2 and f"({', '.join(skipped)})" in said.text
    assert watched.monitor.overflows.has_untried


def test_overflows_that_have_not_ended_are_judged_after_the_script(script):
    said = script.write(MODEL, "model.bias.register_hook(lambda _: None)\nSTEPS = 1", SCALED).run("--watch")
    assert (said.status, said.complete) == (0, True) and "skipped 1" in said.log


@slow
def test_a_diagnosis_puts_back_what_a_weights_hook_counts(script):
    counts = "calls = []\nmodel.bias.register_hook(calls.append)\nSTEPS = 3"
    script.write(MODEL, counts, SCALED, "torch.save(len(calls), 'calls.pt')").run("--diagnose", "--step", 2)
    assert torch.load("calls.pt") == 3


def test_gradients_that_are_never_cleared_after_an_overflow(script, watched):
    loop = """
    for step in range(8):
        scaler.scale(half_loss()).backward()
        scaler.unscale_(opt)
        if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
            scaler.step(opt)
            opt.zero_grad()
        scaler.update()
    """
    said = script.write(MODEL, loop).run("--watch")
    assert (said.status, said.step, watched.monitor.fault.symptom) == (1, 2, Symptom.STALE)
    assert "Call zero_grad()" in said.log  # At once, and not only in the verdict at the end.


def test_two_optimizers_under_one_scaler_share_a_step_also_when_it_is_skipped(script, watched):
    loop = """
    maker = nn.Linear(4, 8)
    other = torch.optim.SGD(maker.parameters(), 1e-2)
    for step in range(9):
        opt.zero_grad()
        scaler.scale(half_loss()).backward()
        scaler.step(opt)
        with torch.autocast("cpu", torch.float16):
            loss = model(maker(torch.randn(8, 4))).float().mean()
        other.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(other)
        scaler.update()
    """
    said = script.write(MODEL, loop).run("--watch")
    assert (said.status, said.step, watched.monitor.fault, watched.steps.finder.reached) == (0, None, None, 9)


STORES = """
import copy
model = {model}
opt, average = torch.optim.{optimizer}(model.parameters(), 1e-3), copy.deepcopy(model).requires_grad_(False)
for step in range(1, 7):
    model(torch.randn(16, 8).to(model[0].bias) * ({size} if step == 3 else 1)).float().square().mean().backward()
    opt.step()
    opt.zero_grad()
    {tail}
"""
PLAIN = {"model": "nn.Sequential(nn.Linear(8, 8))", "optimizer": "SGD", "size": 1, "tail": "pass"}
SPOILT = {
    "By step 4, `1.running_var`": {"model": "nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).half()", "size": 3e3},
    "By step 4, `exp_avg_sq` of Adam": {"optimizer": "Adam", "size": 1e12},
    "By step 6, `0.bias`": {"tail": "model[0].bias.data *= torch.nan if step == 6 else 1"},
    "train.py:12 wrote it": {"tail": "average[0].bias.add_(model[0].bias.detach().abs() / (step - 1))"},
}


@pytest.mark.parametrize("words", SPOILT)
def test_stored_state_that_goes_bad_while_the_loss_is_finite(script, words):
    said = script.write(STORES.format(**PLAIN | SPOILT[words])).run("--watch")
    assert said.status == 1 and words in said.text and said.complete == ("wrote" in words)


def test_a_buffer_that_starts_at_inf_is_meant_to(script):
    model = "nn.Sequential(nn.Linear(8, 8)); model.register_buffer('least', torch.tensor(torch.inf))"
    assert script.write(STORES.format(**PLAIN | {"model": model})).run("--watch").status == 0


HEALTHY = {
    "a metric of a call with gradients": """
    for step in range(3):
        model(torch.randn(8, 8)).square().mean().backward()
        opt.step()
        print(model(torch.randn(8, 8))[:0].mean().item())
    """,
    "a term that is left out": """
    for rows in (8, 0, 8):
        y = model(torch.randn(8, 8))
        loss, extra = y.square().mean(), y[:rows].mean()
        (loss if extra.isnan() else loss + extra).backward()
        opt.step()
    """,
}


@pytest.mark.parametrize("loop", HEALTHY)
def test_a_nan_that_the_loop_does_not_train_on_is_named_and_is_no_fault(script, watched, loop):
    said = script.write(MODEL, HEALTHY[loop]).run("--watch")
    _, place = watched.steps.losses.passed_over
    assert said.status == 0 and f"train.py:{place.line}" in said.text


def test_a_penalty_on_scaled_gradients_overflows_with_the_scale(script):
    loop = """
    for step in range(12):
        opt.zero_grad()
        loss = half_loss()
        (scaled,) = torch.autograd.grad(scaler.scale(loss), model.weight, create_graph=True)
        loss = loss + (scaled / scaler.get_scale()).norm() / 100
        print("finite", loss.isfinite().item())
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
    """
    said = script.write(MODEL, loop).run("--watch")
    assert said.status == 0 and "finite False" in said.log


FAULTS = {
    "a gradient that is divided by its norm": """
    for step in range(1, 5):
        opt.zero_grad()
        (model(torch.randn(8, 8)).mean() * (step != 3)).backward()
        model.weight.grad.div_(model.weight.grad.norm())  # culprit
        opt.step()
    """,
    "a norm that overflows in clipping": """
    model.half()
    for step in range(1, 5):
        opt.zero_grad()
        (model(torch.ones(1, 8).half() * 200).float().sum() * (200 if step == 3 else 1)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)  # culprit
        opt.step()
    """,
    "an optimizer within backward": """
    model.bias.register_post_accumulate_grad_hook(lambda _: opt.step() or opt.zero_grad())
    for step in range(1, 5):
        (model(torch.randn(8, 8)) * (torch.rand(8, 1) - float(step == 3)).sqrt()).mean().backward()  # culprit
    """,
    "no module and no optimizer": """
    weight = torch.randn(8, requires_grad=True)
    for step in range(1, 5):
        (weight * (torch.rand(8) - float(step == 3)).log()).mean().backward()  # culprit
        with torch.no_grad():
            weight -= weight.grad
    """,
    "a later check that raises": """
    for step in range(1, 5):
        y = torch.distributions.Normal(model(torch.randn(8)), 1).mean
        (y * torch.tensor(2.5 - step).sqrt()).sum().backward()  # culprit
        opt.step()
    """,
}


@pytest.mark.parametrize("loop", [pytest.param(name, marks=[slow] * (n > 0)) for n, name in enumerate(FAULTS)])
def test_a_fault_gets_its_step_and_its_line(script, loop):
    said = script.write(MODEL * ("model" in FAULTS[loop]), FAULTS[loop]).run("--watch")
    assert (said.status, said.step, said.complete) == (1, 3, True) and "# culprit" in said.blames


def test_an_origin_before_the_replay_leaves_the_verdict_incomplete(script):
    loop = """
    for step in range(1, 4):
        target = torch.tensor(1.5 - step).sqrt()
        (model(torch.randn(8, 8)) - target).square().mean().backward()
        opt.step()
    """
    said = script.write(MODEL, loop).run("--watch")
    assert (said.status, said.step, said.complete) == (1, 2, False) and "made before" in said.text
    assert "watch" not in said.alarms[0]["fix"]
