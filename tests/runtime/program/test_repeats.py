"""A conclusion is drawn only from runs that repeat the capture, and no run leaves anything behind."""

import collections
import copy
import dataclasses
import functools
import itertools
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from helpers import all_same_bits, line_of
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import alarms
from torch import nn

import ampexplore as ax
from ampexplore.runtime.program import undo

pytestmark = pytest.mark.filterwarnings("ignore")

GLOBAL_RNG = np.random.default_rng(0)


def mlp():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))


def refusal(findings):
    return next((sentence for sentence in findings.unchecked if "does not repeat" in sentence), None)


class Counting(nn.Module):
    calls = 0

    def forward(self):
        self.calls += 1
        return self.calls


class Noisy(nn.Module):
    def forward(self):
        return GLOBAL_RNG.normal()


@dataclasses.dataclass(slots=True)
class Cache:
    seen: collections.deque = dataclasses.field(default_factory=collections.deque)
    length: int = 0


def grown(cache):
    cache.seen.append(torch.ones(()))
    cache.length += 1
    return sum(cache.seen) + cache.length


def closing_over(state, draw):
    return lambda _: draw(state)


# Each gives a function from the step's own argument to a number, which changes from call to call.
RESTORED = {
    "numpy": lambda: closing_over(np.random.default_rng(1), lambda rng: rng.normal()),
    "old numpy": lambda: closing_over({"rngs": [np.random.RandomState(1)]}, lambda held: held["rngs"][0].randn()),
    "python": lambda: closing_over(random.Random(1), lambda rng: rng.gauss(0, 1)),
    "torch": lambda: closing_over(
        torch.Generator(), lambda rng: torch.randn((), generator=rng.manual_seed(rng.initial_seed() + 1))
    ),
    "global": lambda: closing_over(Noisy(), lambda module: module()),
    "module": lambda: closing_over([Counting()], lambda modules: modules[0]()),
    "argument": lambda: grown,
}


def counter(shape):
    return lambda: closing_over(itertools.count(), lambda steps: shape(next(steps)))


def every(period, phase):
    return counter(lambda step: 2.0 * (step % period == phase))


LASTING = st.one_of(
    st.just(lambda: closing_over((x for x in torch.randn(99, 16)), next)),
    st.just(lambda: closing_over([], lambda seen: seen.append(0) or len(seen))),
    st.builds(lambda length: lambda: closing_over(iter([1.0] * length), next), st.integers(1, 4)),
    st.builds(lambda rate: counter(lambda step: rate * step), st.sampled_from([1e-6, 1e-3, 1.0])),
    st.builds(lambda start: counter(lambda step: 2.0 * (step >= start)), st.integers(1, 5)),
    st.builds(lambda length: counter(lambda step: 2.0 * (step // length % 2)), st.integers(1, 3)),
    st.builds(every, st.integers(2, 5), st.integers(0, 4)),
)


def step_with(state, place, finish=lambda y: y):
    model = mlp()

    def step(x, cache):
        amount = state(cache)
        y = model(x + amount if place == "input" else x)
        if place == "backward":
            y.register_hook(lambda gradient: (gradient * (1 + abs(amount))).to(gradient.dtype))
        return finish(y + amount if place == "output" else y)

    return step


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    st.one_of(LASTING, LASTING, st.sampled_from(sorted(RESTORED))),
    st.sampled_from(["input", "output", "backward"]),
    st.sampled_from(["float16", "bfloat16"]),
)
def test_state_of_a_steps_own_never_draws_an_alarm(state, place, dtype):
    torch.manual_seed(0)
    step, cache = step_with(RESTORED.get(state, state)(), place), Cache()
    run = ax.capture(step, (torch.randn(8, 16), cache), dtype=dtype, loss=lambda y: y.float().square().mean())
    found = run.diagnose()
    assert alarms(found) == []
    assert state not in RESTORED or refusal(found) is None
    assert cache == Cache()


def cancelling(y):
    return (y.bfloat16() + 500) - 500


@pytest.mark.parametrize("state", RESTORED)
def test_a_fault_is_found_where_the_state_can_be_put_back(state):
    run = ax.capture(step_with(RESTORED[state](), "input", cancelling), (torch.randn(8, 16), Cache()), mode="no_grad")
    (finding,) = alarms(run.diagnose())
    assert finding.line == line_of(cancelling, "return") and finding.confirmed


def test_a_fault_is_found_beside_a_cache_that_only_the_first_run_fills():
    table = functools.cache(lambda: torch.arange(16).cos())
    found = ax.capture(lambda x: cancelling(x * table()), torch.randn(8, 16), mode="no_grad").diagnose()
    assert refusal(found) is None and alarms(found)[0].line == line_of(cancelling, "return")


def test_what_the_capture_itself_shows_is_still_reported_but_not_confirmed():
    batches = iter(torch.linspace(300, 400, 9).half())
    found = ax.capture(lambda: next(batches).square(), dtype="float16").diagnose()
    assert [(finding.check, finding.confirmed) for finding in found] == [("overflow", "")]
    assert refusal(found)


def test_the_first_op_that_differs_is_named():
    model, x, batches = mlp(), torch.ones(16), iter(torch.arange(99.0))

    def step():
        hidden = model(x)
        hidden = hidden + next(batches)
        return model(hidden)

    run = ax.capture(step)
    said = f"first differs at `add` (test_repeats.py:{line_of(step, 'next')}), where an operand is from 0 to 0"
    assert said in refusal(run.diagnose(compiled=True))
    for work in (run.accuracy, run.gradient_errors, run.repair):
        with pytest.raises(ax.StaleCapture, match=r"does not repeat.*first differs at `add`"):
            work()


@pytest.mark.parametrize(("size", "repeats"), [(1e-6, True), (0.3, False)])
def test_a_kernel_that_is_not_deterministic_is_allowed_its_noise(size, repeats):
    with torch.library._scoped_library("noisy", "DEF") as library:
        library.define("add(Tensor x) -> Tensor")
        entropy = np.random.default_rng(0).normal(size=(20, 8, 16)).tolist()

        def kernel(x):
            with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
                return x * (1 + size * torch.tensor(entropy.pop()))

        library.impl("add", kernel, "CPU")
        found = ax.capture(torch.ops.noisy.add, torch.randn(8, 16), mode="no_grad").diagnose()
    assert alarms(found) == [] and (refusal(found) is None) == repeats


@pytest.mark.parametrize(("finish", "reruns"), [(torch.clone, 2), (torch.argmax, 3)])
def test_healthy_code_costs_few_reruns_and_a_closure_keeps_what_it_was_given(finish, reruns):
    model, calls = mlp(), []
    run = ax.capture(lambda x: calls.append(x) or finish(model(x)), torch.randn(8, 16))
    assert alarms(run.diagnose()) == [] and len(calls) == 1 + reruns


def test_a_generator_is_left_where_the_user_has_it_and_reruns_start_where_the_capture_did():
    model, rng, twin = mlp(), np.random.default_rng(0), np.random.default_rng(0)
    run = ax.capture(lambda: model(torch.from_numpy(rng.normal(size=16)).float()))
    assert rng.normal() == twin.normal()
    assert refusal(run.diagnose()) is None
    assert rng.normal() == twin.normal()


def test_a_kv_cache_does_not_grow_and_the_output_has_the_grown_one():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).eval()
    ids = torch.tensor([[4]])
    with torch.no_grad():
        cache = model(torch.tensor([[1, 2, 3]]), use_cache=True).past_key_values
        exact = model(ids, past_key_values=copy.deepcopy(cache)).logits
    run = ax.capture(model, ids, {"past_key_values": cache}, dtype="fp16", mode="no_grad")
    error = ((run.output.logits - exact).norm() / exact.norm()).item()
    assert run.accuracy().attrs["rel_error"] == pytest.approx(error, rel=0.05)
    assert (cache.get_seq_length(), run.output.past_key_values.get_seq_length()) == (3, 4)


def test_arguments_are_as_before_and_the_output_is_as_returned():
    def step(batch, tags, array):
        batch["loss"] = batch.pop("x").sum() + float(array.sum())
        batch["more"].append(tags.pop())
        array += 1
        return batch

    batch, tags, array = {"x": torch.ones(2), "more": []}, {"tag"}, np.zeros(2)
    run = ax.capture(step, (batch, tags, array))
    assert run.repair().ok
    assert (list(batch), batch["more"], tags, array.tolist()) == (["x", "more"], [], {"tag"}, [0, 0])
    assert run.output == {"more": ["tag"], "loss": 2}


def test_a_loader_among_the_arguments_is_not_rewound_halfway():
    batches = iter(torch.utils.data.DataLoader(torch.arange(9.0)))
    ax.capture(lambda batches: next(batches) + 1, (batches,))
    assert (batches._num_yielded, next(batches).item()) == (1, 1)


def test_a_module_loses_the_attributes_and_hooks_that_it_gave_itself():
    class Hooking(nn.Linear):
        def forward(self, x):
            self.losses.append(x)
            self.handle = self.register_forward_hook(lambda *_: None)
            return super().forward(x)

    model = Hooking(2, 2)
    model.losses = []
    ax.capture(model, torch.ones(2))
    assert (model.losses, hasattr(model, "handle"), len(model._forward_hooks)) == ([], False, 0)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_scripted_buffers_are_put_back():
    model = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    before = copy.deepcopy(dict(model.state_dict()))
    ax.capture(model, torch.randn(3, 4)).accuracy()
    assert all_same_bits(dict(model.state_dict()), before)


@pytest.mark.parametrize("is_hidden", [False, True])
def test_optimizers_and_schedulers_of_any_kind_are_put_back(is_hidden):
    model, x, schedules = nn.Linear(4, 4), torch.randn(2, 4), torch.optim.lr_scheduler
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
    chain = schedules.SequentialLR(optimizer, [schedules.LinearLR(optimizer), schedules.ConstantLR(optimizer)], [2])
    parts = optimizer, chain, schedules.ReduceLROnPlateau(optimizer)
    get = itertools.repeat(parts).__next__ if is_hidden else lambda: parts

    def closure():
        model.zero_grad()
        (loss := model(x).square().mean()).backward()
        return loss

    def step():
        optimizer, chain, plateau = get()
        plateau.step(optimizer.step(closure).item())
        chain.step()

    step()
    before = copy.deepcopy([part.state_dict() for part in parts])
    assert ax.capture(step, autocast=False).exception is None
    assert all_same_bits([part.state_dict() for part in parts], before)


@pytest.mark.parametrize("is_signal", [False, True])
def test_ctrl_c_within_the_undo_waits_for_its_end(is_signal, monkeypatch):
    model, batch = nn.BatchNorm1d(2), {"x": torch.randn(3, 2)}
    before, handler = copy.deepcopy(dict(model.state_dict())), signal.signal(signal.SIGINT, signal.default_int_handler)
    copy_back, calls = undo._copy_back, itertools.count()

    def interrupted(*args):
        if is_signal:
            os.kill(os.getpid(), signal.SIGINT)
        elif next(calls) % 2 == 0:
            raise KeyboardInterrupt
        copy_back(*args)

    monkeypatch.setattr(undo, "_copy_back", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ax.capture(lambda batch: model(batch.pop("x")), (batch,))
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert all_same_bits(dict(model.state_dict()), before) and list(batch) == ["x"] and model.weight.grad is None


def test_work_on_another_thread_is_named():
    norm, x = nn.BatchNorm1d(4), torch.randn(3, 4)

    def in_pool():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.sin, x).result() * 2

    def in_thread():
        (thread := threading.Thread(target=norm, args=(x,))).start()
        thread.join()

    for fn, is_named in ((in_pool, True), (in_thread, True), (lambda: norm(x), False)):
        assert any("another thread" in note for note in ax.capture(fn).notes()) == is_named


def test_cycles_attribute_dicts_and_frozen_exceptions():
    class Attributes(dict):
        __getattr__ = dict.__getitem__

    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    def fail(x):
        raise Frozen(len(x + 1))

    model, batch = mlp(), {"x": torch.randn(16)}
    batch["itself"] = batch
    for fn in (lambda batch: Attributes(logits=model(batch["x"])), lambda batch: (model(batch["x"]), batch)):
        run = ax.capture(fn, (batch,), loss=lambda _: model.get_parameter("0.bias").sum())
        assert run.exception is None and alarms(run.diagnose()) == []
    assert ax.capture(fail, torch.ones(2)).exception == Frozen(2)


def test_a_private_file_stays_private(tmp_path):
    (path := tmp_path / "private").touch(0o600)
    ax.capture(torch.sin, torch.ones(2)).save(path)
    assert path.stat().st_mode & 0o777 == 0o600
