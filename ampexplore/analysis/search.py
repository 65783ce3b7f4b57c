"""The order in which to try call sites in float32, and how to find the few that are needed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from ..model.accuracy import Accuracy, CallSite, SiteError
from ..model.dtypes import FLOAT16_MAX, HALVES, spacing
from .accuracy import is_trusted, suspects, weight

_MANY_LAYERS = 4


class Measurements(NamedTuple):
    """`dtype_from` leads from a site to the one that decides its dtype. `deciders` feed choices that flipped."""

    accuracy: Accuracy
    dtype_from: Mapping[CallSite, CallSite]
    deciders: Collection[CallSite]


def ranking(measured: Measurements, goal: float, margin: float) -> list[CallSite]:
    """The float32 sites likeliest to help come first. `goal` is the error that the outputs may keep."""
    accuracy, dtype_from, deciders = measured
    sites = [found for found in accuracy.sites if found.site in dtype_from]
    # Where a run goes non-finite or raises, what it did just before is to blame.
    broken = next((index for index, found in enumerate(sites) if found.rel_error == math.inf), len(sites))
    nearness = {
        found.site: -abs(broken - index - 0.75) - len(sites) * (index > broken) for index, found in enumerate(sites)
    }
    suspicion = {found.site: rank for rank, found in enumerate(suspects(accuracy, deciders))}
    has_shares = accuracy.share_sum is not None
    outputs_are_off = (accuracy.rel_error or 0) > goal

    def urgency(found: SiteError) -> tuple[float, ...]:
        if has_shares and outputs_are_off:
            return (-suspicion.get(found.site, len(suspicion)),)
        has_no_suspect = not has_shares or broken < len(sites)
        likelihood = nearness[found.site] if has_no_suspect else weight(found)
        return _is_out_of_range(found, margin), _is_unusual(found), likelihood

    return list(dict.fromkeys(dtype_from[found.site] for found in sorted(sites, key=urgency, reverse=True)))


def _is_out_of_range(found: SiteError, margin: float) -> bool:
    if found.headroom is not None and found.headroom < margin:
        return True
    return found.dtype == "float16" and ((found.grad_max_abs or 0) > FLOAT16_MAX or (found.grad_flushed or 0) > 0.1)


def _is_unusual(found: SiteError) -> bool:
    return (found.local_error or 0) > (4 * spacing(1, found.dtype) if found.dtype in HALVES else 0)


def sizes(accuracy: Accuracy, goal: float, count: int) -> Iterator[int]:
    """How many of the ranked sites to try: first as many as the shares say, then twice that, up to all."""
    size = 1
    if is_trusted(accuracy) and accuracy.rel_error and accuracy.rel_error > goal:
        left = 1.0  # Of the squared error.
        for size, share in enumerate(sorted(map(weight, accuracy.sites), reverse=True), 1):  # noqa: B007
            if (left := left - share) <= (goal / accuracy.rel_error) ** 2:
                break
    while size < count:
        yield size
        size *= 2
    yield count


def between_their_like(overflowing: list[CallSite]) -> list[CallSite]:
    """Where one line overflows in many layers, all of them but the first and the last."""
    lines: dict[CallSite, list[CallSite]] = defaultdict(list)
    for site in overflowing:
        lines[site._replace(module="")].append(site)
    return [site for sites in lines.values() if len(sites) >= _MANY_LAYERS for site in sites[1:-1]]


def shrink(sites: list[CallSite], suffices: Callable[[list[CallSite]], bool], chunk: int) -> None:
    """Leave out sites for as long as the rest suffices: `chunk` at a time, then fewer, the last ones first."""
    while True:
        before = len(sites)
        for end in range(len(sites), 0, -chunk):
            if suffices(rest := sites[: max(0, end - chunk)] + sites[end:]):
                sites = rest
        if chunk == 1 and len(sites) == before:
            return
        chunk = max(1, min(chunk, len(sites)) // 2)
