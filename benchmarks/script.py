"""What `ampexplore run --watch` costs a healthy script, and what keeping a step for replay takes."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import psutil
import torch

import ampexplore as ax
from ampexplore.monitor.finite_checks import GradientChecks
from ampexplore.monitor.monitor import Monitor
from ampexplore.monitor.sampling import INTERVAL, Sampler
from ampexplore.monitor.script_steps import ScriptSteps
from ampexplore.monitor.taper import Taper

from .memory import in_new_process
from .overhead import gpt2
from .watch import OwnTime

_STEPS, _SAMPLED = 10, (4, 8)
_OWN_WORK = {
    ScriptSteps: "start before_call _check_pass before_update after_update start_tail stop _after_call",
    GradientChecks: "listen read close",
    Taper: "_entry",
}


@contextmanager
def _watching() -> Iterator[ScriptSteps]:
    """As the command watches a script, but around a block."""
    monitor = Monitor(print, print, Sampler(), None, counts_updates=True)
    steps = ScriptSteps(monitor, None, False, False, print)
    with ExitStack() as stack:
        steps.hook(stack)
        stack.enter_context(steps.finder.searching())
        yield steps
        steps.finder.give_up()
        steps.conclude(None)
    assert monitor.fault is None


def _training(tokens: int, **config: int) -> tuple[Callable[..., None], int]:
    """A float32 step, or only a micro-batch of it, and the bytes of the weights."""
    model, ids = gpt2(tokens, **config)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step(updates: bool = True) -> None:
        batch = ids.clone()
        model(batch, labels=batch).loss.backward()
        if updates:
            optimizer.step()
            optimizer.zero_grad()

    step()
    return step, sum(weight.nbytes for weight in model.parameters())


def _seconds(work: Callable[[], None]) -> float:
    """Of the processor, which other work on the machine disturbs less than the clock."""
    start = time.process_time()
    work()
    return time.process_time() - start


def _resident() -> int:
    gc.collect()
    return psutil.Process().memory_info().rss


def watched_script() -> str:
    plain, watched, own = {}, {}, {}
    with ExitStack() as stack:
        timer = OwnTime(stack, _OWN_WORK, time.process_time)
        steps, (step, _) = stack.enter_context(_watching()), _training(256)
        for number in range(2, _STEPS + 1):
            timer.take()
            watched[number] = _seconds(step)
            steps.stop()  # As the next call of the model would.
            own[number] = timer.take()
            with steps.finder.paused():
                plain[number] = _seconds(step)
    usual = [number for number in plain if number not in _SAMPLED]
    seconds = statistics.median(plain.values())
    ratio = statistics.median(watched[number] / plain[number] for number in usual)
    share = statistics.median(own[number] for number in usual) / seconds
    sample = statistics.median(watched[number] for number in _SAMPLED) / seconds - 1 - share
    return (
        f"GPT-2 124M, 256 tokens, fused AdamW ({seconds:.2f} s a step): watched {ratio:.3f} times. The monitor's own "
        f"work is {share:.1%} of a step, and a sample {sample:.0%} of one in {INTERVAL}: "
        f"{share + sample / INTERVAL:.1%} in all (aim 3%)"
    )


def watched_memory() -> str:
    """Measured in a new process, since this one is still giving back what earlier benchmarks took."""
    return in_new_process(_watched_memory)


def _watched_memory() -> str:
    said = []
    for unit, updates in (("step", True), ("micro-batch", False)):
        with _watching():
            (step, _), marks = _training(16, n_layer=2, n_embd=64, n_head=2, vocab_size=1000), {}
            for number in range(1, 1001):
                step(updates)
                if number in (200, 600, 1000):
                    marks[number] = _resident()
        said.append(", ".join(f"{size / 1e6:.1f} MB at {unit} {number:,}" for number, size in marks.items()))
    return "; ".join(said)


def _live_bytes() -> int:
    gc.collect()
    storages = (
        thing.untyped_storage() for thing in gc.get_objects() if type(thing) in (torch.Tensor, torch.nn.Parameter)
    )
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def replay_memory() -> str:
    step, weights = _training(64)
    before = _live_bytes()
    with ax.record(replay=True) as run:
        step()
    kept = _live_bytes() - before
    assert run.exception is None
    return f"GPT-2 124M with AdamW: the recording holds {kept / (3 * weights):.2f} copies of weights and state (aim 1)"


BENCHMARKS = {"watched_script": watched_script, "watched_memory": watched_memory, "replay_memory": replay_memory}
