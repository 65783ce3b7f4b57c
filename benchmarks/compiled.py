"""What the dynamo and AOT stages cost, against compiling the same step."""

from __future__ import annotations

import torch

import ampexplore as ax

from .overhead import NARROW, gpt2, train_step
from .timing import in_turns

_ROUNDS = 3


def compiled_stages(layers: int = 12) -> str:
    model, ids = gpt2(64, n_layer=layers, **NARROW)
    runs = [ax.capture(model, ids, {"labels": ids}, dtype="bf16") for _ in range(_ROUNDS + 1)]

    def stages() -> None:
        run = runs.pop()
        assert all(run.fx(stage) for stage in ("dynamo", "aot_forward", "aot_backward"))

    def cold_compile() -> None:
        torch._dynamo.reset()
        train_step(torch.compile(model, backend="aot_eager"), ids)  # type: ignore[arg-type]

    seconds = in_turns(_ROUNDS, plain=cold_compile, ours=stages)
    return (
        f"narrow GPT-2, dynamo and both AOT stages: {seconds['ours']:.1f} s, a cold aot_eager step "
        f"{seconds['plain']:.1f} s: {seconds['ours'] / seconds['plain']:.2f} times"
    )


BENCHMARKS = {"compiled_stages": compiled_stages}
