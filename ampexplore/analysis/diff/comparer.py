"""Judges each pair of calls, and follows the data to find which differences cause the others."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from ...model.diff import Behaviour, Difference, DifferenceKind, StageComparison
from .alignment import Pair, align
from .sentences import REGION, SWAP, WEIGHTS, DifferenceReason, Sentences
from .sides import BOTH_AOT_STAGES, StageSide
from .work import Work

_COPIES = ("clone", "lift_fresh_copy")


def compare(a: StageSide, b: StageSide) -> StageComparison:
    """The stages that `stages_needed` names must be in each recording."""
    if not a.phases & b.phases:
        raise ValueError(
            f"{a.name!r} and {b.name!r} have no pass in common here: one is forward, the other backward. "
            f"{BOTH_AOT_STAGES!r} stands for both of AOTAutograd's graphs."
        )
    return _Comparer(a, b).result()


@dataclass(slots=True, eq=False)
class _FoundDifference:
    """A difference, with its `root` if it is a consequence."""

    difference: Difference
    root: _FoundDifference | None = None
    motive: Hashable = None


class _Comparer:
    def __init__(self, a: StageSide, b: StageSide) -> None:
        self._sides, self._say = (a, b), Sentences(a, b)
        self._phases = a.phases & b.phases
        self._found: dict[Work, _FoundDifference] = {}
        self._first: dict[Hashable, _FoundDifference] = {}
        ours, theirs = a.recording.settings, b.recording.settings
        self._swap = (ours.dtype, theirs.dtype) if ours.dtype != theirs.dtype else None
        # These motives are one setting, however many calls it touches.
        self._settings = {SWAP, WEIGHTS} if ours.autocast == theirs.autocast else {SWAP, WEIGHTS, REGION}

    def result(self) -> StageComparison:
        pairs = list(self._while_both_run(align(*(side.works() for side in self._sides))))
        found = [item for a, b in pairs if (item := self._judge(a, b))]
        found += list(self._failures_outside_ops(found))
        in_shared_phases = [(a, b) for a, b in pairs if _either(a, b).call.phase in self._phases]
        compared = sum(bool(a and b) for a, b in in_shared_phases)
        return StageComparison(self._say.labels, self._listed(found), compared, self._notes(in_shared_phases))

    def _listed(self, found: list[_FoundDifference]) -> list[Difference]:
        """The causes, and then their consequences. Of a phase that one side lacks, only errors and causes are shown."""
        shown = {item for item in found if item.difference.phase in self._phases or item.difference.kind == "error"}
        shown |= {item.root for item in shown if item.root}
        causes = [item for item in found if item in shown and item.root is None]
        positions = {item: position for position, item in enumerate(causes)}
        differences = [item.difference for item in causes]
        for item in found:
            if item in shown and item.root:
                differences.append(replace(item.difference, cause=positions[item.root]))
        return differences

    def _while_both_run(self, pairs: list[Pair]) -> Iterator[Pair]:
        """What one side does after the other has crashed is no difference of its own."""
        last_shared = max((index for index, (a, b) in enumerate(pairs) if a and b), default=-1)
        for index, (a, b) in enumerate(pairs):
            other_side = self._sides[1] if a else self._sides[0]
            is_after_its_crash = index > last_shared and other_side.failure is not None
            if not is_after_its_crash or _either(a, b).behaviour.error:
                yield a, b

    def _judge(self, a: Work | None, b: Work | None) -> _FoundDifference | None:
        work = _either(a, b)
        kind = self._kind(a, b) if a and b else self._lone_kind(work, a is None)
        if kind is None:
            return None
        # Of a call that one side has split up, the other side has the name.
        written = min((w.forward or w for w in (a, b) if w), key=lambda w: len({node.call for node in w.nodes}))
        sides = a.behaviour if a else None, b.behaviour if b else None
        derived = work.forward is not None
        item = _FoundDifference(
            Difference(kind, work.call.phase, written.call.name, written.call.module, *sides, "", derived)
        )
        self._explain(item, a, b)
        self._found.update((work, item) for work in (a, b) if work)
        return item

    def _kind(self, a: Work, b: Work) -> DifferenceKind | None:
        ours, theirs = a.behaviour, b.behaviour
        if ours.error or theirs.error:
            return None if ours.error and theirs.error else "error"
        if a.call.phase == "recompute" and any(side.name != "eager" for side in self._sides):
            return None  # A compiler repeats only the part of a call that backward needs.
        if None not in (ours.nonfinite, theirs.nonfinite) and bool(ours.nonfinite) != bool(theirs.nonfinite):
            return "nonfinite"
        # A gradient always gets the dtype of its tensor, so in a derivative only the work itself can differ.
        if not a.forward and _conflict(ours.gives, theirs.gives):
            return "dtype"
        if any(side.name == "dynamo" for side in self._sides):  # It shows nothing of a call but its result.
            return None
        if a.precisions and b.precisions and a.precisions.isdisjoint(b.precisions):
            return "dtype"
        if a.forward or any(side.name == "inductor" for side in self._sides):  # Its passes move casts about.
            return None
        return "cast" if a.autocasts != b.autocasts and ours.takes != theirs.takes else None

    def _lone_kind(self, work: Work, in_b: bool) -> DifferenceKind | None:
        own, other, only = self._sides[in_b], self._sides[not in_b], work.behaviour
        if only.error:
            return None if self._fails_alike() else "error"
        if work.forward or work.call.phase in ("optimizer", "recompute"):
            return None
        # The compiler drops unused and repeated casts and leaves some code outside its graphs; inductor adds casts.
        if own.name != other.name and (other.name != "eager" or own.name == "inductor"):
            return None
        converts = work.main.kind == "cast" or work.main.reason == "promotion"
        return "cast" if converts and only.gives and set(only.takes) - set(only.gives) else None

    def _explain(self, item: _FoundDifference, a: Work | None, b: Work | None) -> None:
        """Give a difference its root, its motive and its sentence."""
        difference, work = item.difference, _either(a, b)
        forward = self._found.get(work.forward) if work.forward else None
        sources = [source for side in (a, b) if side for source in side.sources()]
        read = [self._found[source] for source in sources if source in self._found]
        carriers = [other for other in read if other.difference.kind == difference.kind == "nonfinite"]
        if carriers:  # It only passes on an inf or NaN that it was given.
            reason, earlier = DifferenceReason(), carriers
        else:
            reason, earlier = self._reason_and_causes(difference, a, b, forward, read)

        cause = earlier[0] if earlier else None
        if cause is None and reason.motive in self._settings:
            cause = self._first.get(reason.motive)
        item.motive = reason.motive
        if cause:
            item.root = cause.root or cause
            item.motive = reason.motive or cause.motive
        self._first.setdefault(reason.motive, item)

        sentence = reason.sentence
        if earlier and not (sentence or carriers):
            sentence = "Its forward differs." if earlier[0] is forward else self._say.reads(earlier[0].difference)
        difference.why = f"{self._say.what(difference, work, bool(carriers))} {sentence}".strip()

    def _reason_and_causes(
        self,
        difference: Difference,
        a: Work | None,
        b: Work | None,
        forward: _FoundDifference | None,
        read: list[_FoundDifference],
    ) -> tuple[DifferenceReason, list[_FoundDifference]]:
        """A call's own reason to differ, and the earlier differences that it follows from.

        Those are that of its `forward`, if it is a derivative, or else some of the differing calls that it has `read`.
        """
        if a and b and difference.kind in ("dtype", "cast") and self._is_swapped(a.behaviour, b.behaviour):
            is_said = SWAP in self._first
            return DifferenceReason(SWAP, "" if is_said else "That is autocast's dtype."), []
        reason = self._say.own_reason(a, b) if a and b else DifferenceReason()
        earlier = [forward] if forward else [other for other in read if _hands_on(other.difference)]
        if self._swap:  # Beside a changed dtype, what does not simply follow it is a cause of its own.
            return reason, [other for other in earlier if other.motive != SWAP]
        if reason.motive and not forward:
            return reason, [other for other in earlier if other.motive == reason.motive]
        if a and b and not (reason.motive or earlier):
            return self._say.other_reason(a, b), []
        return reason, earlier

    def _is_swapped(self, ours: Behaviour, theirs: Behaviour) -> bool:
        """Whether the two are the same but for autocast's dtype."""
        pairs = list(zip((ours.dtype, *ours.gives), (theirs.dtype, *theirs.gives), strict=False))
        return bool(self._swap) and all(pair[0] == pair[1] or pair == self._swap for pair in pairs)

    def _failures_outside_ops(self, found: list[_FoundDifference]) -> Iterator[_FoundDifference]:
        """The code's own `raise`, or the compiler's refusal, has no node."""
        for in_b, side in enumerate(self._sides):
            behaviours = (item.difference.b if in_b else item.difference.a for item in found)
            if (failure := side.failure) and not self._fails_alike() and not any(x and x.error for x in behaviours):
                raised = Behaviour(failure.node_id, failure.site, error=f"{failure.kind}: {failure.message}")
                why = f"Only {self._say.labels[in_b]} raises {failure.kind} here."
                a, b = (None, raised) if in_b else (raised, None)
                yield _FoundDifference(Difference("error", failure.phase, "", "", a, b, why))

    def _fails_alike(self) -> bool:
        ours, theirs = (side.failure for side in self._sides)
        if ours is None or theirs is None:
            return False
        text = self._sides[0].recording.code(ours.site)
        return ours.site == theirs.site or (bool(text) and text == self._sides[1].recording.code(theirs.site))

    def _notes(self, pairs: list[Pair]) -> list[str]:
        notes = []
        if self._sides[0].phases != self._sides[1].phases:
            notes.append(f"Only {'forward' if 'forward' in self._phases else 'backward'} was compared.")
        elif "backward" in self._phases and any(side.name == "dynamo" for side in self._sides):
            notes.append(f"Dynamo's graph has no casts and no built-in backward: {BOTH_AOT_STAGES!r} has both.")
        for in_b, (side, name) in enumerate(zip(self._sides, self._say.labels, strict=True)):
            alone = [work for pair in pairs if pair[not in_b] is None and (work := pair[in_b])]
            if unseen := [work for work in alone if _computes(work) and work not in self._found]:
                first = f"{unseen[0].call.name} at {side.recording.place(unseen[0].call.site)}"
                notes.append(f"Calls that only {name} has: {len(unseen):,}, the first being {first}.")
            skipped = (stage.notes[0] for stage in side.stages if stage.status == "skipped")
            notes += [f"{name}: {note}" for note in dict.fromkeys(skipped)]
        if self._fails_alike() and (failure := self._sides[0].failure):
            notes.append(f"Both raise at {self._sides[0].recording.place(failure.site)}.")
        return notes


def _either(a: Work | None, b: Work | None) -> Work:
    work = a or b
    assert work
    return work


def _computes(work: Work) -> bool:
    """Whether it is a call that does arithmetic. A constant is not, nor is a dropout of 0, which may copy."""
    is_written = not work.forward and work.call.phase != "recompute" and work.call.name not in ("backward", "grad")
    return bool(is_written and work.dtype and work.operands and work.main.short_op not in _COPIES)


def _hands_on(difference: Difference) -> bool:
    """Whether the calls after it get other dtypes."""
    a, b = difference.a, difference.b
    return a is None or b is None or a.gives != b.gives


def _conflict(ours: tuple[str, ...], theirs: tuple[str, ...]) -> bool:
    """One side may drop a result that nothing uses."""
    return not (set(ours) <= set(theirs) or set(theirs) <= set(ours))
