"""What `accuracy()` costs, in plain training steps of time and of peak memory."""

from __future__ import annotations

import ampexplore as ax
from ampexplore import progress

from .memory import peak_bytes
from .overhead import NARROW, gpt2, train_step
from .timing import in_turns

# The step to compare with is in float32: on a CPU, a slow half-precision one would flatter the ratio.
SETTINGS = {"dtype": "bf16", "rules": "cuda"}
# Weights and gradients take most of the first one's memory, activations most of the second one's.
SHAPES = {
    "GPT-2 124M, 256 tokens": (256, {}),
    "6 layers of width 384, 1,024 tokens": (1024, NARROW | {"n_layer": 6, "n_embd": 384, "attn_pdrop": 0}),
}


def _measure(run: ax.Capture) -> None:
    run._captured.recording.accuracy = None
    with progress.sent_to(lambda _: None):
        run.accuracy()


def accuracy_time() -> str:
    lines = []
    for name, (tokens, config) in SHAPES.items():
        model, ids = gpt2(tokens, **config)
        run = ax.capture(model, ids, {"labels": ids}, **SETTINGS)
        seconds = in_turns(
            3,
            plain=lambda model=model, ids=ids: train_step(model, ids, autocast=False),
            ours=lambda run=run: _measure(run),
        )
        lines.append(f"{name}: {seconds['ours'] / seconds['plain']:.1f} float32 steps of {seconds['plain']:.2f} s")
    return "; ".join(lines)


def _work(name: str, what: str) -> None:
    tokens, config = SHAPES[name]
    if what != "imports":
        model, ids = gpt2(tokens, **config)
    if what == "step":
        train_step(model, ids, autocast=False)
    elif what == "accuracy":
        _measure(ax.capture(model, ids, {"labels": ids}, **SETTINGS))


def accuracy_memory() -> str:
    """Each peak is less that of a process which only imports."""
    lines, imports = [], peak_bytes(_work, next(iter(SHAPES)), "imports")
    for name in SHAPES:
        step, ours = (peak_bytes(_work, name, what) - imports for what in ("step", "accuracy"))
        lines.append(f"{name}: {ours / step:.1f} times the {step / 2**20:,.0f} MiB of a float32 step")
    return "; ".join(lines)


BENCHMARKS = {"accuracy_time": accuracy_time, "accuracy_memory": accuracy_memory}
