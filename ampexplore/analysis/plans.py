"""Which layers to put in cheap formats for a given error, and what must be said about the result."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ..model.plan import SCALED_FORMATS, Layer, SavedPlan, flop_shares
from .words import count, figure, listing, percent

_STEPS = 4000  # The whole saving is counted in this many.
_PLAIN_BITS = 16


class Choice(NamedTuple):
    squared_error: float
    formats: Callable[[], dict[str, str]]


def frontier(layers: list[Layer], offered: list[str]) -> list[Choice]:
    """The plans that no other beats in both saving and estimated error, from none cheap to all.

    A layer saves its FLOPs times the bits that it gives up. This is a knapsack with one choice for each layer.
    """
    layers = [layer for layer in layers if not layer.reason]
    whole = sum(layer.flops for layer in layers) * (_PLAIN_BITS - min(SCALED_FORMATS[name] for name in offered)) or 1
    savings = [
        [max(1, round(_STEPS * layer.flops * (_PLAIN_BITS - SCALED_FORMATS[name]) / whole)) for name in offered]
        for layer in layers
    ]
    least = np.full(sum(map(max, savings)) + 1, math.inf)  # By saving, the least squared error.
    least[0] = 0.0
    picks = np.full((len(layers), len(least)), -1, np.int8)
    for index, layer in enumerate(layers):
        before = least.copy()
        for option, (name, saving) in enumerate(zip(offered, savings[index], strict=True)):
            with_it = np.concatenate([np.full(saving, math.inf), before[:-saving] + layer.sensitivity[name] ** 2])
            picks[index, with_it < least], least = option, np.minimum(least, with_it)

    def formats(saving: int) -> dict[str, str]:
        found = {}
        for index in reversed(range(len(layers))):
            if (option := picks[index, saving]) >= 0:
                found[layers[index].module], saving = offered[option], saving - savings[index][option]
        return dict(reversed(found.items()))

    later = np.append(np.minimum.accumulate(least[::-1])[::-1][1:], math.inf)
    kept = {0, *np.flatnonzero(least < later).tolist()}
    return [Choice(float(least[saving]), partial(formats, saving)) for saving in sorted(kept)]


def notes(plan: SavedPlan, before: float, batches: int, is_weighed: bool) -> list[str]:
    eligible, others = ([layer for layer in plan.layers if bool(layer.reason) == flag] for flag in (False, True))
    shares = [f"{percent(share)} in {name}" for name, share in flop_shares(plan.layers, plan.formats).items()]
    error = _about_error(plan, before)
    if plan.unreached:
        unreached = listing([module or "the top module" for module in plan.unreached])
        said = [
            f"Incomplete: the run with this plan never made the matrix product of {unreached}, so the format was "
            f"not measured there. {error}."
        ]
    elif plan.formats:
        layers = f"{len(plan.formats)} of {count(len(eligible), 'eligible layer')}"
        said = [f"{layers} are cheap, with their FLOPs {listing(shares, 5)}. {error}."]
    elif not eligible:
        said = [f"No layer is eligible: only linear and addmm with a module's weight are. {error}."]
    elif plan.ok:
        said = [f"No layer was found that can take {listing(plan.offered)} within the tolerance. {error}."]
    else:
        said = [f"The code misses the tolerance with no layer in a cheap format. {error}."]
    said.append(
        f"The formats were emulated by rounding the operands, in {count(plan.runs, 'run')}. Real kernels add up in "
        "another order, and no speed was measured."
    )
    if batches > 1:
        said.append(f"Each error is the worst of {batches} batches.")
    elif plan.tolerance is not None and plan.formats:
        said.append("This holds for one batch. On others the error can be 50% larger, so pass some as inputs=.")
    if eligible and not is_weighed:
        said.append(
            "The outputs gave no gradient to weigh the layers by, so their sensitivities are only a rough guide."
        )
    for reason in dict.fromkeys(layer.reason for layer in others):
        names = [layer.module or "the top module" for layer in others if layer.reason == reason]
        said.append(f"Not eligible: {listing(names)}. The reason{' for each' * (len(names) > 1)} is that {reason}.")
    return said


def _about_error(plan: SavedPlan, before: float) -> str:
    said = f"The {plan.metric} against float32 is {plan.rel_error:.3g}"
    if plan.worst_output:
        said += f" in {plan.worst_output}, the worst output"
    if plan.tolerance is not None:
        said += f", {'within' if plan.rel_error <= plan.tolerance else 'above'} {plan.tolerance:g}"
    if plan.formats:
        said += f" (as captured it is {before:.3g})"
    if plan.grad_error is not None:
        said += f", and the gradients are off by {plan.grad_error:.3g}"
    return said


def error_per_flop(layer: Layer, name: str) -> float:
    """What the search weighs a layer by. Errors add up as squares, so this is the square over the FLOPs saved."""
    saved = layer.flops * (_PLAIN_BITS - SCALED_FORMATS[name]) / _PLAIN_BITS
    return layer.sensitivity[name] ** 2 / saved if saved else math.inf


def why_it_stays(plan: SavedPlan, layer: Layer) -> str:
    """For an eligible layer that a search has left wide: what it would cost in its best format, beside the others."""
    name = min(layer.sensitivity, key=partial(error_per_flop, layer))
    share = percent(layer.flops / (sum(other.flops for other in plan.layers if not other.reason) or 1))
    said = f"{layer.module or 'The top module'} stays wide. In {name} it would"
    if not math.isfinite(layer.sensitivity[name]):
        return f"{said} give inf or NaN."
    said += f" cause an error of about {layer.sensitivity[name]:.2g} by itself, for {share} of the FLOPs"
    cheap = [error_per_flop(other, plan.formats[other.module]) for other in plan.layers if other.module in plan.formats]
    if not (cheap and (typical := statistics.median(cheap))):
        return f"{said}."
    ratio = error_per_flop(layer, name) / typical
    said += f": {figure(float(f'{ratio:.2g}'))} times the squared error per FLOP saved of the median cheap layer"
    return f"{said}." if ratio > 1 else f"{said}, but the search found no room for it within the tolerances."
