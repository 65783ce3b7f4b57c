"""Asks the judge about one result of the op, with all that an op's check knows besides."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch

from ..analysis import verdict
from ..analysis.masks import NO_MASK, Masks
from ..diagnose.judge import Judge
from ..model import thresholds
from ..model.deviation import Deviation
from ..rerun.rerun import IntendedNonfinite, Rerun
from ..runtime.stats.distance import distance, is_finite, plain, squares

# Gives the result in the wide runs with a jitter of this roundoff and seed, in both directions.
JitteredResults = Callable[[float, int], list[torch.Tensor]]


class OutputMasks(Masks):
    """Where the masks of the outputs begin, by name."""

    def __init__(self, edges: Mapping[str, float]) -> None:
        self._edges = edges

    def edge_of_output(self, name: str) -> float:
        return self._edges.get(name, NO_MASK)


def size_of(tensor: torch.Tensor) -> float:
    """The root mean square of the finite elements."""
    elements = plain(tensor)
    if not is_finite(elements):
        elements = elements.nan_to_num(0, 0, 0)
    return math.sqrt(squares(elements) / max(elements.numel(), 1))


class ResultJudge:
    """For one result, whose true values are `truth`, of a call that computes in the format `dtype`.

    A gradient is the output of the op's backward, so every result gets an output's allowance. A model's gradients get
    more only because they have passed through many ops.
    """

    def __init__(self, name: str, truth: torch.Tensor, dtype: str, masks: Masks, jittered: JitteredResults) -> None:
        self._name, self._truth = name, truth
        self._judge = Judge(_as_run(name, truth), dtype, masks, partial(_farthest_jitter, name, truth, jittered))

    def deviation(self, got: torch.Tensor, peer: torch.Tensor, usual_size: float, harmless: float) -> Deviation:
        """Of the whole result, or of its worst row if only that is off.

        - `peer`: the same result from the reference in the op's own dtypes.
        - `usual_size`: the result's size on the example.
        - `harmless`: a root mean square of the error that is allowed in any case.
        """
        run = _as_run(self._name, got)
        found = self._judge.glance(run).deviations
        if not any(one.is_off or (one.is_noise and one.error) for one in found):
            return found[0]
        size = size_of(self._truth)
        if size <= thresholds.FLOAT64_NOISE * usual_size and not found[0].mismatch:
            return self._beside_zero(found[0], got, peer, usual_size)
        least = harmless / size if size else 0.0
        peers = self._judge.glance(_as_run(self._name, peer))

        def settled(deviations: list[Deviation]) -> Deviation:
            final = [verdict.beside_peer(one, peers.deviation_like(one), least) for one in deviations]
            return next((one for one in final if one.is_off), final[0])

        first = settled(found)
        if not first.is_off or first.mismatch:
            return first
        return settled(self._judge.trial(run).deviations)

    def _beside_zero(self, found: Deviation, got: torch.Tensor, peer: torch.Tensor, usual_size: float) -> Deviation:
        """A true result of zero leaves the rounding of terms that cancel, so only a gross error says anything."""
        allowed = max(thresholds.RUINED_OUTPUT, thresholds.TIMES_JITTER * size_of(peer) / usual_size)
        return replace(found, error=size_of(got) / usual_size, allowed=allowed, is_noise=False)


def _as_run(name: str, tensor: torch.Tensor) -> Rerun:
    # As far as the judge is concerned it may hold inf, which counts only where the other side has none.
    return Rerun(outputs={name: tensor}, intended=IntendedNonfinite(padded=[name]))


def _farthest_jitter(name: str, truth: torch.Tensor, jittered: JitteredResults, roundoff: float, seed: int) -> Rerun:
    """No method, since the judge would then keep all tensors of the attempt until the next garbage collection."""

    def how_far(tensor: torch.Tensor) -> float:
        apart = distance(tensor, truth).difference
        return apart if math.isfinite(apart) else 0.0

    return _as_run(name, max(jittered(roundoff, seed), key=how_far, default=truth))
