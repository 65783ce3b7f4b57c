"""Which call sites a repair tries in float32 first, and how many at a time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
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
    """Order the sites by how likely they are to help in float32. `goal` is the error that the outputs may keep."""
    accuracy, dtype_from, deciders = measured
    sites = [found for found in accuracy.sites if found.site in dtype_from]
    broken = next((index for index, found in enumerate(sites) if found.rel_error == math.inf), len(sites))
    nearness = {found.site: _nearness(index, broken, len(sites)) for index, found in enumerate(sites)}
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


def _nearness(index: int, broken: int, count: int) -> float:
    """How near one of `count` sites is to the blame for the `broken` one, which goes non-finite or raises.

    The site just before it is the nearest, then the broken one itself, then the earlier ones, and last the later ones.
    """
    distance = abs(broken - 0.75 - index)
    return -distance if index <= broken else -distance - count


def _is_out_of_range(found: SiteError, margin: float) -> bool:
    if found.headroom is not None and found.headroom < margin:
        return True
    return found.dtype == "float16" and ((found.grad_max_abs or 0) > FLOAT16_MAX or (found.grad_flushed or 0) > 0.1)


def _is_unusual(found: SiteError) -> bool:
    return (found.local_error or 0) > (4 * spacing(1, found.dtype) if found.dtype in HALVES else 0)


def sizes(accuracy: Accuracy, goal: float, count: int) -> Iterator[int]:
    """How many of the ranked sites to try: first as many as the shares say, then twice that, up to all."""
    size = _needed_by_shares(accuracy, goal)
    while size < count:
        yield size
        size *= 2
    yield count


def _needed_by_shares(accuracy: Accuracy, goal: float) -> int:
    """How many of the largest shares must go for the error to fall to `goal`. 1 if the shares cannot tell."""
    if not (is_trusted(accuracy) and accuracy.rel_error and accuracy.rel_error > goal):
        return 1
    shares = sorted(map(weight, accuracy.sites), reverse=True)
    left = 1.0  # Of the squared error.
    for count, share in enumerate(shares, 1):
        left -= share
        if left <= (goal / accuracy.rel_error) ** 2:
            return count
    return max(1, len(shares))


def between_their_like(overflowing: list[CallSite]) -> list[CallSite]:
    """Where one line overflows in many layers, all of them but the first and the last."""
    lines: dict[CallSite, list[CallSite]] = defaultdict(list)
    for site in overflowing:
        lines[site._replace(module="")].append(site)
    return [site for sites in lines.values() if len(sites) >= _MANY_LAYERS for site in sites[1:-1]]
