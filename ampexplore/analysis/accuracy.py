"""Ties measured errors to the eager stage, and says how far they can be trusted."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import zip_longest

from ..model.accuracy import Accuracy, CallSite, ScaleRange, SiteError
from ..model.dtypes import HALVES
from ..model.graph import Site
from ..model.recording import Recording
from .words import listing

_TRUSTED_WITHIN = 0.1
_CANCELLING = 2.0  # The sum of the shares' magnitudes.
ONLY_NOISE = (
    "gradients of the float32 run are zero but for rounding, as those of the sum of a softmax are, so gradients were "
    "only checked for inf and NaN. To compare them, use a loss that depends on the weights."
)

Onward = tuple[CallSite | None, CallSite | None]


@dataclass(slots=True)
class AccuracyFacts:
    """What was seen on the way.

    - `onward`: where the mixed and the float32 run go next after they part. None is the end.
    - `choice`: the first site whose integer or boolean results differ, and in how many elements.
    - `leak`: an operator that stayed in half precision in the float32 run.
    - `left_narrow`: the kernels and modules that refuse float32, and ran there as captured.
    - `has_only_noise`: the gradients of the float32 run are all zero but for rounding, and those of the other finite.
    """

    mixed_fault: str | None
    reference_fault: str | None
    onward: Onward | None
    choice: tuple[CallSite, int] | None
    unrepeated: list[CallSite]
    scales_own_loss: bool
    leak: str | None
    left_narrow: list[str]
    is_mixed_sound: bool
    has_only_noise: bool


def line_of(site: CallSite) -> Site | None:
    return None if site.file is None or site.line is None else Site(site.file, site.line)


def describe(site: CallSite, recording: Recording) -> str:
    """As "linear in head (model.py:15)"."""
    place = recording.place(line_of(site))
    return f"{site.call}{f' in {site.module}' if site.module else ''}{f' ({place})' if place else ''}"


def nodes_by_site(recording: Recording, sites: Collection[CallSite]) -> dict[CallSite, list[str]]:
    """The ids of the forward nodes of each site. The eager stage opens some calls that are one site here."""
    found: dict[CallSite, list[str]] = defaultdict(list)
    for node in recording.stages["eager"].nodes:
        if node.call.phase == "forward":
            found[CallSite.of(node.call)].append(node.id)
    opened = {site._replace(call=""): site for site in sites if site not in found}
    for site in [site for site in found if site not in sites]:
        if whole := opened.get(site._replace(call="")):
            found[whole] += found[site]
    return found


def optimizer_sites(recording: Recording) -> set[CallSite]:
    """Those of clipping, scalers and optimizers."""
    return {CallSite.of(call) for call, _ in recording.stages["eager"].calls() if call.phase == "optimizer"}


def names_in_half(recording: Recording) -> set[str]:
    """The parameters and inputs that are half precision, or that are cast to it."""
    values = (value for node in recording.stages["eager"].nodes for value in node.inputs)
    return {recording.origin(value).name for value in values if value.dtype in HALVES}


def half_dtypes(recording: Recording) -> set[str]:
    nodes = recording.stages["eager"].nodes
    return {value.dtype for node in nodes for value in (*node.inputs, *node.outputs)} & set(HALVES)


def parting(mixed: list[CallSite], reference: list[CallSite]) -> tuple[CallSite | None, Onward | None]:
    """The last site that two paths share and the next of each, if they differ."""
    for index, (one, other) in enumerate(zip_longest(mixed, reference)):
        if one != other:
            return mixed[index - 1] if index else None, (one, other)
    return None, None


def is_trusted(accuracy: Accuracy) -> bool:
    return accuracy.share_sum is not None and abs(accuracy.share_sum - 1) <= _TRUSTED_WITHIN


def weight(found: SiteError) -> float:
    """How much a site seems to matter. An overflow hides its own share."""
    return math.inf if found.local_error == math.inf and not found.confirmed else abs(found.share or 0.0)


def suspects(accuracy: Accuracy, deciders: Collection[CallSite]) -> list[SiteError]:
    """The sites that round, the likeliest cause of the error first."""
    rounding = [found for found in accuracy.sites if found.local_error]
    # A flipped choice has no derivative, so its error is missing from the estimates.
    explained = sum(weight(found) for found in rounding)
    first = deciders if explained < 0.5 else ()
    return sorted(rounding, key=lambda found: (found.site in first, weight(found), found.local_error), reverse=True)


def deciders(accuracy: Accuracy, path: list[CallSite], choices: Collection[CallSite]) -> set[CallSite]:
    """The last sites that round before each choice that came out otherwise, as a router's do before `topk`."""
    rounding = {found.site for found in accuracy.sites if found.local_error}
    found: set[CallSite] = set()
    recent: list[CallSite] = []
    for site in path:
        if site in choices:
            found.update(recent)
        elif site in rounding:
            recent = [*recent[-1:], site]
    return found


def power_of_two(scale: float) -> str:
    return f"2**{round(math.log2(scale))}"


def about_leak(op: str) -> str:
    return f"The float32 run is not all float32, so errors are understated: {op} stayed in half precision."


def about_left_narrow(names: list[str]) -> str:
    return f"The float32 run leaves as captured what refuses float32, so its rounding is unmeasured: {listing(names)}."


def notes(accuracy: Accuracy, recording: Recording, facts: AccuracyFacts) -> list[str]:
    return [
        *_about_outputs(accuracy, recording, facts),
        *_about_paths(accuracy, recording, facts),
        *_about_gradients(accuracy, recording, facts),
    ]


def _about_outputs(accuracy: Accuracy, recording: Recording, facts: AccuracyFacts) -> Iterator[str]:
    if facts.reference_fault:
        verdict = "fails, so what follows it is not measured" if facts.is_mixed_sound else "is bad too"
        yield f"The float32 run {verdict}: it {facts.reference_fault}"[:400].rstrip(".") + "."
    if facts.left_narrow:
        yield about_left_narrow(facts.left_narrow)
    if facts.leak:
        yield about_leak(facts.leak)
    if facts.mixed_fault:
        yield f"The mixed run {facts.mixed_fault}. Only what ran before that is measured."
    if accuracy.rel_error is None:
        if not (facts.mixed_fault or facts.reference_fault):
            yield "The code returns no tensor or float, so there is no final error to share out."
    elif accuracy.rel_error == math.inf:
        yield "The outputs are inf or NaN, or of another shape than in float32, so there are no shares."
    elif accuracy.rel_error == 0:
        yield "The outputs are the same as in float32."
    elif accuracy.share_sum is None:
        yield f"{accuracy.rel_error:.1%} of the integer outputs differ from float32's. Integers give no shares."
    else:
        yield f"The outputs are {accuracy.rel_error:.2g} from float32's (relative L2). {_trust(accuracy, recording)}"
    over = [found for found in accuracy.sites if found.headroom is not None and found.headroom < 1]
    if over:
        first = over[0]
        more = f". In all, {len(over)} sites have a headroom_ratio below 1" if over[1:] else ""
        yield f"{describe(first.site, recording)} reaches {first.max_abs:,.6g}, more than {first.dtype} holds{more}."
    elif first_bad := next((found for found in accuracy.sites if found.local_error == math.inf), None):
        yield f"{describe(first_bad.site, recording)} gives inf or NaN where float32, on the same inputs, does not."
    if facts.unrepeated:
        more = f" and {len(facts.unrepeated) - 1} more" if facts.unrepeated[1:] else ""
        yield (
            f"{describe(facts.unrepeated[0], recording)}{more} could not be repeated and differentiated in "
            "float32. Shares miss the error that arises or passes there."
        )


def _trust(accuracy: Accuracy, recording: Recording) -> str:
    if is_trusted(accuracy):
        cancel = sum(abs(found.share or 0.0) for found in accuracy.sites) > _CANCELLING
        caveat = " Some errors cancel each other, so other inputs may rank the sites otherwise."
        return f"The shares add up to {accuracy.share_sum:.2f}, so they can be trusted.{caveat if cancel else ''}"
    doubt = f"The estimated shares add up to {accuracy.share_sum:.2f}, not 1, so take them only as a ranking."
    measured = sorted((found for found in accuracy.sites if found.confirmed), key=weight, reverse=True)
    if not measured:
        return doubt
    listing = ", ".join(f"{describe(found.site, recording)} has {found.share:.2f}" for found in measured)
    return f"{doubt} Measured by running the site in float32: {listing}."


def _about_paths(accuracy: Accuracy, recording: Recording, facts: AccuracyFacts) -> Iterator[str]:
    if facts.onward:
        mixed, reference = (f"goes on to {describe(site, recording)}" if site else "ends" for site in facts.onward)
        after = f"after {describe(accuracy.parted_at, recording)}" if accuracy.parted_at else "from the start"
        yield f"The runs take different paths {after}: the mixed run {mixed}, the float32 run {reference}."
    if facts.choice and (facts.onward or (accuracy.rel_error and not is_trusted(accuracy))):
        site, count = facts.choice
        yield f"The runs first choose differently at {describe(site, recording)}, in {count:,} of its elements."


def _about_gradients(accuracy: Accuracy, recording: Recording, facts: AccuracyFacts) -> Iterator[str]:
    if facts.has_only_noise:
        yield f"The {ONLY_NOISE}"
    if accuracy.grad_error is not None:
        worst = max(accuracy.gradients, key=lambda found: found.rel_error)
        made_up = " under a made-up loss" if recording.made_up_loss else ""
        if accuracy.grad_error == math.inf:
            count = sum(found.rel_error == math.inf for found in accuracy.gradients)
            yield f"{count} of {len(accuracy.gradients)} gradients are inf or NaN{made_up}."
        elif accuracy.grad_error == 0:
            yield f"The gradients are the same as in float32{made_up}."
        else:
            yield (
                f"The gradients are {accuracy.grad_error:.2g} from float32's{made_up}; "
                f"the furthest is that of {worst.name}, at {worst.rel_error:.2g}."
            )
    if accuracy.loss_scales and "float16" in half_dtypes(recording):
        yield _about_scales(accuracy.loss_scales, None if facts.scales_own_loss else recording.settings.loss_scale)


def _about_scales(scales: ScaleRange, present: float | None) -> str:
    low, high = map(power_of_two, scales)
    tail = ", as a factor on the code's own" if present is None else f"; this capture has {present:g}"
    if scales.low > scales.high:
        return f"No loss scale suits float16: some gradients overflow above {high}, some underflow below {low}{tail}."
    return f"No gradient overflows or underflows float16 with a loss scale from {low} to {high}{tail}."
