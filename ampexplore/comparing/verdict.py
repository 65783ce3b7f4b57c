"""Gives the verdict on two runs: a difference in logic if there is one, and otherwise what rounding has done."""

from __future__ import annotations

import math

from ..analysis.compare import faded, origins, sentences, table
from ..analysis.compare.results import PairedResult
from ..analysis.diff import sides as diff_sides
from ..model import thresholds
from ..model.comparison import Cause, Compared, Letter, Place, ValuePair
from ..model.graph import Failure
from ..model.thresholds import SAME_IN_FLOAT32, SAME_IN_FLOAT64
from .logic import Logic
from .rounding import RoundingJudge
from .runs import Witness


def compare(a: Witness, b: Witness) -> Compared:
    labels = diff_sides.labels(diff_sides.StageSide(a.recording), diff_sides.StageSide(b.recording))
    compiles = [runs.recording.uses_compile for runs in (a, b)]
    if compiles[0] != compiles[1] and labels == ("a", "b"):
        labels = ("compiled", "eager") if compiles[0] else ("eager", "compiled")
    titles = [runs.recording.title for runs in (a, b)]
    if labels != ("a", "b"):
        titles = [f"{title} ({label})" for title, label in zip(titles, labels, strict=True)]
    found = Compared((titles[0], titles[1]), labels, (a.sources, b.sources))
    if not _one_raises(found, a, b):
        _Decision(found, a, b).decide()
    found.notes += [note for runs in (a, b) for note in runs.notes]
    found.notes = list(dict.fromkeys(found.notes))
    return found


def _one_raises(found: Compared, a: Witness, b: Witness) -> bool:
    failures = [runs.given.failure or (runs.compiled.failure if runs.compiled else None) for runs in (a, b)]
    if failures[0] and failures[1]:
        raise ValueError(sentences.both_raise(failures[0], failures[1]))
    failure = failures[0] or failures[1]
    if failure is None:
        return False
    runs = a if failures[0] else b
    found.cause = "compiler" if not runs.given.failure else "unknown" if runs.float32.failure else "precision"
    found.places = [_place_of(failure, runs, "a" if runs is a else "b")]
    found.notes.append(sentences.raises(found, failure))
    return True


def _place_of(failure: Failure, runs: Witness, letter: Letter) -> Place:
    recorded = runs.recording.stages["eager"].failure
    node = runs.recording.by_id.get(recorded.node_id or "") if recorded else None
    module, call = (node.call.module, node.call.name) if node else ("", "")
    file, line = failure.site or (None, None)
    return Place(module, call, file, line, failure.phase, letter)


class _Decision:
    """`spoilt` has the values that differ on the way to the results, by their side and their position."""

    def __init__(self, found: Compared, a: Witness, b: Witness) -> None:
        for runs, letter in ((a, "a"), (b, "b")):
            if not any(value.role == "output" for value in runs.given.values):
                raise ValueError(f"The outputs cannot be matched: {letter} returns no tensor or float.")
        self.found, self.runs, self.logic = found, (a, b), Logic(a, b)
        self.matching = self.logic.matching
        self.rounding = RoundingJudge(found, self.runs, self.logic)
        self.spoilt: set[tuple[str, int]] = set()
        self.other_arguments = ""

    def decide(self) -> None:
        found, matching, logic = self.found, self.matching, self.logic
        found.rel_error = matching.gap(matching.worst_output)
        found.grad_error = matching.grad_error
        found.reference = logic.reference
        said = self._verdict()
        found.pairs = self._pairs()
        self._mark_place()
        found.notes += [*said, *logic.remarks, *self.rounding.remarks]
        found.notes += sentences.caveats(matching, logic.blur, found)

    def _verdict(self) -> list[str]:
        found, matching, logic = self.found, self.matching, self.logic
        if logic.split:
            return [self._blame_split(logic.split)]
        is_identical = all(map(matching.is_identical, matching.results))
        if not (logic.differing or is_identical):
            return [self._blame_cast() or self.rounding.decide()]
        remarks = []
        if logic.differing:
            said = self._blame_logic(logic.differing)
            # Where the first thing that the code does is to round them, weights and inputs are as good as equal.
            if not (is_identical and (logic.blur or found.cause in ("weights", "inputs"))):
                return [said]
            remarks.append(sentences.hidden_by_rounding(matching, logic.differing[0]))
            found.cause, found.places, found.reference_explains = None, [], None
        found.verdict = "identical"
        return [sentences.identical(matching), *remarks]

    def _blame_cast(self) -> str | None:
        """Integers that half precision cannot hold are other integers, however small the step is beside their size."""
        matching = self.matching
        for result in matching.outputs:
            for side, own in matching.of(result) if not result.is_float and matching.gap(result) else ():
                if site := origins.rounded_integers(side, own):
                    self.found.cause, self.found.places = "precision", [side.place(site)]
                    return sentences.in_precision(self.found, matching, result, math.inf, None, self.logic.reference)
        return None

    def _blame_split(self, split: faded.Split) -> str:
        found, matching = self.found, self.matching
        ends = list(zip(matching.sides, (split.value, split.match.other), strict=True))
        found.cause, found.reference_explains = "logic", SAME_IN_FLOAT64
        found.places = [side.place(side.values[index].site) for side, index in ends]
        self.spoilt = {(side.letter, index) for side, index in ends}
        arguments = sentences.other_arguments(*(side.values[index] for side, index in ends))
        return f"{sentences.faded(found, matching, split.gap)} {arguments}".rstrip()

    def _blame_logic(self, differing: list[PairedResult]) -> str:
        found, matching, logic = self.found, self.matching, self.logic
        # An update follows from what is left in `.grad`, so that is nearer to the cause.
        worst = max(differing, key=lambda result: (result.is_left, result.is_float, matching.wide_gap(result)))
        if not logic.blur:
            finest = (
                SAME_IN_FLOAT64 if logic.reference == "float64" else thresholds.TIMES_SPREAD * thresholds.FLOAT32_NOISE
            )
            matching.pair_within(min(SAME_IN_FLOAT32, max(finest, matching.wide_gap(worst) / thresholds.MOST_GROWTH)))
        starts = [[index for result in differing for index in result.values[side]] for side in (0, 1)]
        if worst.has_other_shape or worst.is_left:
            cause, name = self._part_at(worst)
        elif worst.kind == "change":
            cause, name = self._part_in_state(worst)
        elif worst.kind == "output":
            cause, name = self._part_in_forward(starts)
        else:
            cause, name = self._part_in_backward(starts)
        found.cause = "unknown" if logic.is_blind and cause == "logic" else cause
        found.reference_explains = None if logic.is_blind else matching.pairings[0].tolerance
        said = sentences.in_logic(found, matching, worst, name, None if logic.is_blind else logic.reference)
        return f"{said} {self.other_arguments}".rstrip()

    def _part_at(self, result: PairedResult) -> tuple[Cause, str]:
        """At the calls that have made it."""
        makers = [(side, side.values[own[0]]) for side, own in self.matching.of(result)]
        self.found.places = [side.place(value.site) for side, value in makers if value.site.call]
        return "logic", ""

    def _part_in_state(self, result: PairedResult) -> tuple[Cause, str]:
        """At the calls that write it, unless what they are given differs already."""
        if not all(side.is_changed(own[0]) for side, own in self.matching.of(result)):
            return self._part_at(result)
        cause, name = self._part_in_forward(list(result.values))
        self.found.places = [place for place in self.found.places if place.call] or self.found.places
        return cause, name

    def _part_in_forward(self, starts: list[list[int]]) -> tuple[Cause, str]:
        matching = self.matching
        pairings = matching.pairings
        firsts = [origins.first_spoilt(pairing, own) for pairing, own in zip(pairings, starts, strict=True)]
        for number, (pairing, mine, theirs) in enumerate(zip(pairings, firsts, reversed(firsts.copy()), strict=True)):
            self.spoilt |= {(pairing.x.letter, index) for index in mine.spoilt}
            is_alike = pairing.x.values[mine.first].site.call == pairing.y.values[theirs.first].site.call
            if mine.twin is None and is_alike and pairing.same_shape(mine.first, theirs.first):
                firsts[number] = mine._replace(twin=theirs.first)
        partings = list(map(origins.traced_back, pairings, firsts))
        indices = []
        for pairing, mine, theirs in zip(pairings, partings, reversed(partings), strict=True):
            # Among rows that the other side lacks, a side cannot see where it begins to differ.
            own = [] if pairing.has_extra_rows and theirs.twin is not None else [mine.first]
            indices.append(min(own + ([] if theirs.twin is None else [theirs.twin])))
        values = [side.values[index] for side, index in zip(matching.sides, indices, strict=True)]
        self.spoilt |= set(zip("ab", indices, strict=True))
        self.found.places = [side.place(value.site) for side, value in zip(matching.sides, values, strict=True)]
        self.other_arguments = sentences.other_arguments(*values)
        name = next((value.name for value in values if value.is_leaf), "")
        return origins.cause_of(pairings, indices), name

    def _part_in_backward(self, starts: list[list[int]]) -> tuple[Cause, str]:
        sides = self.matching.sides
        if places := [side.place(side.reference.redrawn, "recompute") for side in sides if side.reference.redrawn]:
            self.found.places = places
            return "random", ""
        for pairing, own in zip(self.matching.pairings, starts, strict=True):
            site, spoilt = origins.last_spoilt_gradient(pairing, own)
            self.spoilt |= {(pairing.x.letter, index) for index in spoilt}
            self.found.places.append(pairing.x.place(site, "backward"))
        return "logic", ""

    def _pairs(self) -> list[ValuePair]:
        matching, pairs = self.matching, []
        in_backward = bool(self.found.places) and self.found.places[0].phase != "forward"
        for results in (matching.outputs, matching.gradients[::-1]):
            if results:
                phase = results[0].phase
                inner = table.inner_pairs(matching, self.spoilt if in_backward == (phase == "backward") else (), phase)
                # Of compiled code only the results are its own, and equal eager values would seem to vouch for it.
                is_hollow = any(runs.compiled for runs in self.runs) and not any(pair.gap for pair in inner)
                pairs += [] if is_hollow else inner
                pairs += [table.result_pair(matching, result, self.rounding.allowed(result)) for result in results]
        pairs += [table.result_pair(matching, result, self.rounding.allowed(result)) for result in matching.changes]
        if self.logic.is_blind:
            for pair in pairs:
                pair.float32_gap = None
        return table.trial_pairs(self.rounding.fault) + pairs if self.rounding.fault else pairs

    def _mark_place(self) -> None:
        """The first pair at the place, or else in its module."""
        pairs, places = self.found.pairs, self.found.places
        at_place = [pair for pair in pairs if pair.a in places or pair.b in places]
        modules = {(place.module, place.phase) for place in places}
        near = at_place or [p for p in pairs if {(p.a.module, p.a.phase), (p.b.module, p.b.phase)} & modules]
        tolerance = self.matching.pairings[0].tolerance
        off = [pair for pair in near if (pair.float32_gap or 0) > tolerance]
        for pair in (off or at_place or near[-1:])[:1]:
            pair.parts = True
