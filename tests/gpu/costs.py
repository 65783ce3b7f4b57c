"""Time and peak memory against the plain step, with nothing else on the device."""

import functools

from benchmarks import gpu as benchmark

from .checks import Check, Miss, need

TARGETS = {("llama_1b", "capture"): {"time_ratio": 1.5, "memory_ratio": 1.1}}


def judged(found, targets):
    over = [f"{key} is {found[key]:.3f}, and may be {most}" for key, most in targets.items() if found[key] > most]
    if over:
        raise Miss("; ".join(over), found)
    return found


def measured(model, tool, side):
    need("transformers")
    # The targets are for the full size on a GPU.
    targets = TARGETS.get((model, tool), {}) if side.device == "cuda" else {}
    return judged(benchmark.cost(model, tool, side.device), targets)


def checks(target):
    # The quick tools come first, so that a slow one cannot use up their time.
    pairs = [(m, tool) for tools in (benchmark.ONE_RUN, benchmark.RERUNS) for m in benchmark.MODELS for tool in tools]
    return [Check(".".join(pair), functools.partial(measured, *pair), alone=True) for pair in pairs]
