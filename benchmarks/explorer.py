"""A report's size, and how long Chromium takes to its first picture and to answer a click."""

from __future__ import annotations

import os
import random
import shutil
import statistics
import tempfile
from pathlib import Path

import torch
from playwright.sync_api import Browser, sync_playwright

import ampexplore as ax

from .huge import capture_llama_70b
from .overhead import gpt2

FIVE_STAGES = ("eager", "dynamo", "aot_forward", "aot_backward", "aot_inference")
ROUNDS = 5

# Each time ends when the frame after `data-ready` has been painted.
_WATCH = """
window.painted = () => new Promise((done) => {
  const look = () => document.querySelector("[data-ready]") ? setTimeout(() => done(performance.now())) : requestAnimationFrame(look);
  requestAnimationFrame(look);
});
window.first = painted();
"""  # noqa: E501
_CLICK = """async (selector) => {
  const target = [...document.querySelector(".ampexplore").shadowRoot.querySelectorAll(selector)].at(-1);
  const { x, y, width, height } = target.getBoundingClientRect();
  const start = performance.now();
  target.dispatchEvent(new MouseEvent("click", { bubbles: true, clientX: x + width / 2, clientY: y + height / 2 }));
  return await painted() - start;
}"""
_CLICKS = {
    "a call": ".box[data-node]",
    "a tab": "[data-view=flow]",
    "the flow": ".overview",
    "the zoom": ".dot",
    "back to the graph": "[data-view=graph]",
}


def _visit(browser: Browser, url: str) -> dict[str, float]:
    page = browser.new_page(viewport={"width": 1400, "height": 900})
    page.add_init_script(_WATCH)
    page.goto(url)
    times = {"first": page.evaluate("first")}
    for name, selector in _CLICKS.items():
        page.wait_for_timeout(300)
        times[name] = page.evaluate(_CLICK, selector)
    page.close()
    return times


def measure(report: Path, megabytes: float, first_ms: float, click_ms: float) -> str:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which(os.environ.get("CHROMIUM", "chromium")))
        visits = [_visit(browser, report.as_uri()) for _ in range(ROUNDS)]
    times = {name: statistics.median(visit[name] for visit in visits) for name in visits[0]}
    slowest = max(_CLICKS, key=times.__getitem__)
    return (
        f"{report.stat().st_size / 1e6:.2f} MB (aim {megabytes}), first picture {times['first']:.0f} ms "
        f"(aim {first_ms}), a click on a call {times['a call']:.0f} ms, "
        f"the slowest click ({slowest}) {times[slowest]:.0f} ms (aim {click_ms})"
    )


def _report(name: str, run: ax.Capture, stages: tuple[str, ...], *aims: float) -> str:
    ops = sum(len(run.table(stage)) for stage in stages)
    with tempfile.TemporaryDirectory() as folder:
        return f"{name}, {ops:,} ops: {measure(run.to_html(Path(folder, 'report.html'), stages), *aims)}"


def explorer_gpt2() -> str:
    model, ids = gpt2(32)
    run = ax.capture(model, ids, {"labels": ids}, dtype="bf16", rules="cuda")
    return _report("GPT-2 124M in five stages", run, FIVE_STAGES, 1, 1000, 100)


def explorer_llama() -> str:
    return _report("Llama 70B", capture_llama_70b(), ("eager",), 5, 2000, 200)


def flat(x: torch.Tensor) -> torch.Tensor:
    """Ops in no order, so that nothing folds as a repeat, with skips of many lengths."""
    pick, made = random.Random(0), [x]
    for _ in range(20_000):
        last, earlier = made[-1], pick.choice(made[-30:])
        steps = (last.tanh, last.cos, last.sin, last.half if last.dtype == torch.float32 else last.float)
        made.append(pick.choice(steps)() if pick.random() < 0.7 else last.maximum(earlier))
    return made[-1]


def explorer_flat() -> str:
    run = ax.capture(flat, torch.randn(64), dtype="fp16", mode="no_grad")
    return _report("A flat function", run, ("eager",), 5, 2000, 200)


BENCHMARKS = {function.__name__: function for function in (explorer_gpt2, explorer_llama, explorer_flat)}
