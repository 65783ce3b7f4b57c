"""What a difference is, and why, in words."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from ...model.diff import Behaviour, Difference
from ...model.graph import WEIGHT_ROLES
from ..casts import LIST_TITLES, label, listed_name
from .sides import StageSide, labels
from .work import Work

# Why calls differ: autocast's dtype, whether autocast is on, or the dtype that weights are stored in.
SWAP, REGION, WEIGHTS = "swap", "region", "weights"


class DifferenceReason(NamedTuple):
    """Differences with one `motive` may have one cause."""

    motive: Hashable = None
    sentence: str = ""


class Sentences:
    def __init__(self, a: StageSide, b: StageSide) -> None:
        self._sides, self.labels = (a, b), labels(a, b)

    def both(self, ours: str, theirs: str) -> str:
        """As "float32 (eager) against float16 (aot)"."""
        if (ours, theirs) == self.labels:
            return f"{ours} against {theirs}"
        return f"{ours} ({self.labels[0]}) against {theirs} ({self.labels[1]})"

    def own_reason(self, a: Work, b: Work) -> DifferenceReason:
        """What would make this call differ even if its operands were alike."""
        listed = a.listed or b.listed
        if listed is None:
            return DifferenceReason()
        ours, theirs = a.behaviour.autocast, b.behaviour.autocast
        settings = [side.recording.settings for side in self._sides]
        if bool(ours) != bool(theirs):
            sentence = f"Autocast is on only in {self.labels[ours is None]}"
            if a.call.phase == "backward" and self._sides[ours is None].traces_backward_with_forward:
                sentence += ": torch.compile traces backward under the autocast state around the compiled call"
            return DifferenceReason(REGION, f"{sentence}.")
        if ours and theirs and ours != theirs and (ours, theirs) != (settings[0].dtype, settings[1].dtype):
            return DifferenceReason(REGION, f"Autocast's dtype is {self.both(ours, theirs)}.")
        titles = [LIST_TITLES.get(work.listed.policy or "") if work.listed else None for work in (a, b)]
        if settings[0].rules != settings[1].rules and titles[0] != titles[1]:
            lists = [f"on autocast's {title}" if title else "on no list" for title in titles]
            places = [f"{where} for {side.rules.upper()}" for where, side in zip(lists, settings, strict=True)]
            return DifferenceReason(listed.listed, f"{listed_name(listed)} is {', and '.join(places)}.")
        return DifferenceReason()

    def other_reason(self, a: Work, b: Work) -> DifferenceReason:
        """For a call that no earlier difference explains."""
        if a.behaviour.takes != b.behaviour.takes:
            for ours, theirs in zip(a.operands, b.operands, strict=False):
                if ours.dtype != theirs.dtype:
                    origin = a.run.recording.origin(ours)
                    is_weight = origin.role in WEIGHT_ROLES and origin.dtype == ours.dtype
                    said = f"Its operand, {label(ours, a.run.recording)}, is {self.both(ours.dtype, theirs.dtype)}."
                    return DifferenceReason(WEIGHTS if is_weight else None, said)
        if a.text != b.text:
            return DifferenceReason(None, "The code on this line differs.")
        if a.main.short_op != b.main.short_op and all(side.name != "dynamo" for side in self._sides):
            return DifferenceReason(
                None, f"It takes another path, ending in {self.both(a.main.short_op, b.main.short_op)}."
            )
        return DifferenceReason()

    def reads(self, upstream: Difference) -> str:
        recording = self._sides[not (upstream.a and upstream.a.site == upstream.site)].recording
        return f"It reads the result of {upstream.call} at {recording.place(upstream.site)}."

    def what(self, difference: Difference, work: Work, passes_on: bool) -> str:
        a, b = difference.a, difference.b
        name = f"The backward of {difference.call}" if difference.derived else difference.call
        if difference.kind == "error":
            return self._raises(name, a, b)
        if a is None or b is None:
            only = work.behaviour
            before = next(dtype for dtype in only.takes if dtype not in only.gives)
            name = "custom_fwd" if work.main.reason == "custom_fwd" else name
            verb = "casts" if work.main.kind == "cast" else "promotes"
            return f"Only in {self.labels[a is None]}, {name} {verb} {before} to {only.gives[0]}."
        if difference.kind == "nonfinite":
            said = f"{name} {'passes on' if passes_on else 'makes'} inf or NaN only in {self.labels[not a.nonfinite]}."
            return f"{said} {self._dtypes('It', a, b)}" if (a.dtype, a.gives) != (b.dtype, b.gives) else said
        if difference.kind == "cast":
            return f"Autocast casts other operands: {name} takes {self.both(_listing(a.takes), _listing(b.takes))}."
        return self._dtypes(name, a, b)

    def _dtypes(self, name: str, a: Behaviour, b: Behaviour) -> str:
        if a.dtype and b.dtype and a.dtype != b.dtype:
            return f"{name} runs in {self.both(a.dtype, b.dtype)}."
        return f"{name} returns {self.both(_listing(a.gives), _listing(b.gives))}."

    def _raises(self, name: str, a: Behaviour | None, b: Behaviour | None) -> str:
        in_b = not (a and a.error)
        raising, other = (b, a) if in_b else (a, b)
        operands = f" on {_listing(raising.takes)}" if raising and raising.takes else ""
        fate = f"it runs in {other.dtype}" if other and other.dtype else "nothing raises here"
        return f"{name} raises{operands} in {self.labels[in_b]}; in {self.labels[not in_b]} {fate}."


def _listing(dtypes: tuple[str, ...]) -> str:
    return " and ".join(dtypes) or "no float"
