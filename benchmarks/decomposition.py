"""What the trees of all calls add to a report, in time and in size."""

from __future__ import annotations

import time

import ampexplore as ax
from ampexplore.api.decomposition import decompose_all
from ampexplore.view import payload

from .overhead import NARROW, gpt2


def all_trees() -> str:
    model, ids = gpt2(64, **NARROW)
    run = ax.capture(model, ids, {"labels": ids}, rules="cuda")
    start = time.perf_counter()
    run.table("aot_backward")
    compiled = time.perf_counter()
    decompose_all(run._captured)
    seconds, to_compile = time.perf_counter() - compiled, compiled - start
    recording = run._captured.recording
    return (
        f"narrow GPT-2, {len(recording.by_id):,} nodes, {len(recording.decompositions.trees)} trees: {seconds:.1f} s, "
        f"{seconds / to_compile:.2f} times its compiled stages; {len(payload.pack(recording, 'trees')) / 1024:.0f} KiB"
    )


BENCHMARKS = {"decomposition": all_trees}
