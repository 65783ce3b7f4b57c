"""A script that is watched or diagnosed goes on as it would have."""

from pathlib import Path

import pytest
import torch
from helpers import all_same_bits

LOOP = """
for step in range(1, STEPS + 1):
    model(torch.randn(8, 8)).pow(2).mean().backward()
    opt.step()
    opt.zero_grad()
torch.save(model.state_dict(), "weights.pt")
"""
SCALED = """
class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x) * min(1, count() / 100)
model = Net(8, 8)
opt = torch.optim.SGD(model.parameters(), 1e-1)
"""
COUNTERS = {
    "a global": "calls = 0\ndef count():\n    global calls\n    calls += 1\n    return calls\n",
    "a list": "calls = []\ndef count():\n    calls.append(1)\n    return len(calls)\n",
    "a class": "class Calls:\n    made = 0\ndef count():\n    Calls.made += 1\n    return Calls.made\n",
    "an iterator": "calls = itertools.count(1)\ndef count():\n    return next(calls)\n",
}


def run_and_compare(script, *words):
    script.run_plainly()
    expected = torch.load("weights.pt")
    Path("weights.pt").unlink()
    said = script.run(*words)
    assert all_same_bits(torch.load("weights.pt"), expected)
    return said


def test_a_finite_step_never_runs_twice(script):
    logs = "def count():\n    with open('calls', 'a') as file:\n        return file.write('x')\n"
    said = script.write(logs, SCALED, "STEPS = 101", LOOP).run("--watch")
    assert (said.status, Path("calls").stat().st_size) == (0, 101)


@pytest.mark.parametrize("counter", COUNTERS)
def test_a_diagnosis_leaves_a_counter_where_it_was(script, counter):
    said = run_and_compare(script.write(COUNTERS[counter], SCALED, "STEPS = 5", LOOP), "--diagnose", "--step", 3)
    if counter == "an iterator":  # By then it gives other numbers.
        assert "waits until the script has ended" in said.log and "`calls`" in said.log and said.status == 2
    else:
        assert (said.status, said.complete) == (0, True)


def test_a_diagnosis_that_has_waited_for_the_end_is_whole(script):
    logs = "ticks = itertools.count()\ndef count():\n    next(ticks)\n    return 100\n"
    said = run_and_compare(script.write(logs, SCALED, "STEPS = 5", LOOP), "--diagnose", "--step", 3)
    assert "waits until" in said.log and (said.status, said.complete) == (0, True)


def test_a_replay_puts_back_the_attributes_of_an_optimizer(script):
    warms_up = """
    class Warm(torch.optim.SGD):
        count = 0
        def step(self):
            self.count += 1
            self.param_groups[0]["lr"] = 1e-3 * self.count
            super().step()
    model = nn.Linear(8, 8)
    opt, STEPS = Warm(model.parameters()), 5
    """
    for step in (1, 3):
        assert run_and_compare(script.write(warms_up, LOOP), "--diagnose", "--step", step).status == 0


SIGNALLED = """
class Net(nn.Linear):
    should_stop = False
    def forward(self, x):
        with open("calls", "a") as file:
            file.write("x")
        if os.path.getsize("calls") == 4:  # In the step after the third, or in its first replay.
            signal.raise_signal(signal.{signal})
        return super().forward(x)
open("calls", "w").close()
model = Net(8, 8)
opt = torch.optim.Adam(model.parameters(), 1e-2)
def handler(*_):
    {handler}
signal.signal(signal.SIGTERM, handler)
signal.signal(signal.SIGUSR1, handler)
try:
    for step in range(1, 9):
        model(torch.randn(8, 8)).pow(2).mean().backward()
        opt.step()
        opt.zero_grad()
        if model.should_stop:
            break
except KeyboardInterrupt:
    pass
torch.save(step, "last-step.pt")
"""


@pytest.mark.parametrize(("name", "is_diagnosed"), [("SIGTERM", False), ("SIGUSR1", True)])
def test_a_handler_saves_the_current_weights(script, name, is_diagnosed):
    script.write(SIGNALLED.format(signal=name, handler="torch.save(model.state_dict(), 'weights.pt')"))
    said = run_and_compare(script, "--diagnose", "--step", 3)
    assert f"as {name} came" in said.log and said.complete == is_diagnosed


def test_a_flag_that_a_handler_sets_stays_set(script):
    script.write(SIGNALLED.format(signal="SIGTERM", handler="model.should_stop = True"))
    said = script.run("--diagnose", "--step", 3)
    assert (torch.load("last-step.pt"), said.status) == (4, 2)


def test_ctrl_c_is_the_scripts_to_catch(script):
    said = script.write(SIGNALLED.format(signal="SIGINT", handler="pass")).run("--diagnose", "--step", 3)
    assert (torch.load("last-step.pt"), said.script_failure, said.status) == (4, None, 2)


@pytest.mark.parametrize("words", [("--watch",), ("--diagnose",)], ids=str)
def test_a_step_may_end_within_inference_mode(script, words):
    evaluates = """
    model = nn.Linear(8, 8)
    opt = torch.optim.Adam(model.parameters())
    for step in range(3):
        model(torch.randn(8, 8)).pow(2).mean().backward()
        opt.step()
        with torch.inference_mode():
            model(torch.randn(8, 8))
    torch.save(model.state_dict(), "weights.pt")
    """
    said = run_and_compare(script.write(evaluates), *words)
    assert (said.status, said.script_failure) == (0, None)


def test_the_step_after_the_recorded_one_is_compiled_again(script, watched):
    compiled = """
    model, ran = nn.Linear(8, 8), []
    opt = torch.optim.SGD(model.parameters(), 0.1)
    def backend(graph, _):
        return lambda *inputs: ran.append(step) or graph(*inputs)
    loss_of = torch.compile(lambda x: model(x).pow(2).mean(), backend=backend)
    for step in range(1, 5):
        loss_of(torch.randn(8, 8)).backward()
        opt.step()
    torch.save(ran, "ran.pt")
    """
    assert script.write(compiled).run("--step", 2).status == 0 and torch.load("ran.pt") == [1, 3, 4]
    assert script.run("--watch").status == 0 and torch.load("ran.pt") == [1, 2, 3, 4]
    assert watched.monitor.sampler.met_compiled_code


def test_a_long_step_holds_few_of_its_batches(script):
    accumulates = """
    import weakref
    model, batches = nn.Linear(8, 8), []
    opt = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(100):
        batches.append(weakref.ref(x := torch.randn(8, 8)))
        model(x).pow(2).mean().backward()
    with torch.no_grad():
        for _ in range(100):
            batches.append(weakref.ref(x := torch.randn(8, 8)))
            model(x)
    torch.save(sum(batch() is not None for batch in batches), "alive.pt")
    opt.step()
    """
    assert script.write(accumulates).run("--watch").status == 0 and torch.load("alive.pt") < 20
