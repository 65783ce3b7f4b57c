"""What `ampexplore run --watch` costs a healthy script, and what keeping a step for replay takes."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import psutil
import torch

import ampexplore as ax
from ampexplore.api.script import Request, WatchedRun

from .overhead import gpt2

_BETWEEN_SAMPLES = 50  # So the watched steps include one sample of headroom.


@contextmanager
def _watching() -> Iterator[WatchedRun]:
    """As the command watches a script, but around a block."""
    job = WatchedRun(Request("bench", False, 1, None, False, True, False, None), print)
    with ExitStack() as stack:
        job._hook(stack)
        stack.enter_context(job.finder.searching())
        yield job
        job.finder.give_up()
    assert not job.fault


def _training(tokens: int, **config: int) -> tuple[Callable[[], None], int]:
    """A float32 step, and the bytes of the weights."""
    model, ids = gpt2(tokens, **config)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return step, sum(weight.nbytes for weight in model.parameters())


def _seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _resident() -> int:
    gc.collect()
    return psutil.Process().memory_info().rss


def watched_script() -> str:
    with _watching() as job:
        (step, _), plain, watched = _training(256), [], []
        for _ in range(_BETWEEN_SAMPLES - 1):
            watched.append(_seconds(step))
            with job.finder.paused(), job._taper.away():
                plain.append(_seconds(step))
    assert job.sentry.trend().losses[-1][0] == _BETWEEN_SAMPLES
    return (
        f"GPT-2 124M, 256 tokens, fused AdamW, {len(plain)} steps: {sum(watched) / sum(plain):.3f} times (aim 1.05), "
        f"and {sum(watched[:-1]) / sum(plain[:-1]):.3f} without the step that samples headroom"
    )


def watched_memory() -> str:
    with _watching():
        (step, _), marks = _training(16, n_layer=2, n_embd=64, n_head=2, vocab_size=1000), {}
        for number in range(1, 1001):
            step()
            if number in (200, 600, 1000):
                marks[number] = _resident()
    return ", ".join(f"{size / 1e6:.0f} MB at step {number:,}" for number, size in marks.items())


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
