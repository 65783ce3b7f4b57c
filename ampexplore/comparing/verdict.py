"""Gives the verdict on two runs: a difference in logic if there is one, and otherwise what rounding has done."""

from __future__ import annotations

import math

from ..analysis.compare import faded, origins, sentences, table
from ..analysis.compare.pairing import Pairing
from ..analysis.compare.results import PairedResult
from ..analysis.diff import sides as diff_sides
from ..model import thresholds
from ..model.comparison import Cause, Compared, Letter, Place, ValuePair
from ..model.graph import Failure, Phase
from ..model.thresholds import SAME_IN_FLOAT32, SAME_IN_FLOAT64
from .logic import Logic
from .rounding import RoundingJudge
from .runs import Witness


def compare(a: Witness, b: Witness) -> Compared:
    labels = _labels(a, b)
    titles = a.recording.title, b.recording.title
    if labels != ("a", "b"):
        titles = f"{titles[0]} ({labels[0]})", f"{titles[1]} ({labels[1]})"
    found = Compared(titles, labels, (a.sources, b.sources))
    of_a, of_b = _failure(a), _failure(b)
    if of_a and of_b:
        raise ValueError(sentences.both_raise(of_a, of_b))
    if of_a:
        _blame_exception(found, of_a, a, "a")
    elif of_b:
        _blame_exception(found, of_b, b, "b")
    else:
        _Decision(found, a, b).decide()
    found.notes = list(dict.fromkeys([*found.notes, *a.notes, *b.notes]))
    return found


def _labels(a: Witness, b: Witness) -> tuple[str, str]:
    """What tells the sides apart: their settings, or that one is compiled, or else just "a" and "b"."""
    labels = diff_sides.labels(diff_sides.StageSide(a.recording), diff_sides.StageSide(b.recording))
    if labels != ("a", "b") or a.recording.uses_compile == b.recording.uses_compile:
        return labels
    return ("compiled", "eager") if a.recording.uses_compile else ("eager", "compiled")


def _failure(witness: Witness) -> Failure | None:
    return witness.given.failure or (witness.compiled.failure if witness.compiled else None)


def _blame_exception(found: Compared, failure: Failure, witness: Witness, letter: Letter) -> None:
    """Fill in the verdict where only this side raises."""
    if not witness.given.failure:
        found.cause = "compiler"
    elif witness.float32.failure:
        found.cause = "unknown"
    else:
        found.cause = "precision"
    found.places = [_place_of(failure, witness, letter)]
    found.notes.append(sentences.raises(found, failure))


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
        """Fill in the verdict, the cause and the places, and give the first sentences."""
        found, matching, logic = self.found, self.matching, self.logic
        if logic.split:
            return [self._blame_split(logic.split)]
        is_identical = all(map(matching.is_identical, matching.results))
        if not logic.differing:
            if not is_identical:
                return [self._blame_cast() or self.rounding.decide()]
            found.verdict = "identical"
            return [sentences.identical(matching)]

        sentence = self._blame_logic(logic.differing)
        # Where the first thing that the code does is to round them, weights and inputs are as good as equal.
        is_rounded_away = is_identical and (logic.blur is not None or found.cause in ("weights", "inputs"))
        if not is_rounded_away:
            return [sentence]
        found.verdict = "identical"
        found.cause = found.reference_explains = None
        found.places, found.arguments = [], {}
        return [sentences.identical(matching), sentences.hidden_by_rounding(matching, logic.differing[0])]

    def _blame_cast(self) -> str | None:
        """Blame a cast to half precision that has changed returned integers, however small the step beside them."""
        matching = self.matching
        changed_integers = [result for result in matching.outputs if not result.is_float and matching.gap(result)]
        for result in changed_integers:
            for side, own in matching.of(result):
                if site := origins.rounded_integers(side, own):
                    self.found.cause = "precision"
                    self.found.places = [side.place(site)]
                    return sentences.in_precision(self.found, matching, result, math.inf, None, self.logic.reference)
        return None

    def _blame_split(self, split: faded.Split) -> str:
        found, matching = self.found, self.matching
        ends = list(zip(matching.sides, (split.value, split.match.other), strict=True))
        found.cause, found.reference_explains = "logic", SAME_IN_FLOAT64
        found.places = [side.place(side.values[index].site) for side, index in ends]
        self.spoilt = {(side.letter, index) for side, index in ends}
        found.arguments = origins.other_arguments(*(side.values[index] for side, index in ends))
        return sentences.faded(found, matching, split.gap)

    def _blame_logic(self, differing: list[PairedResult]) -> str:
        found, matching, logic = self.found, self.matching, self.logic
        # An update follows from what is left in `.grad`, so that is nearer to the cause.
        worst = max(differing, key=lambda result: (result.is_left, result.is_float, matching.wide_gap(result)))
        if not logic.blur:
            matching.pair_within(self._tolerance_of_search(worst))
        starts = [[index for result in differing for index in result.values[side]] for side in (0, 1)]
        if worst.has_other_shape or worst.is_left:
            cause, name = self._part_at(worst)
        elif worst.kind == "change":
            cause, name = self._part_in_state(worst)
        elif worst.kind == "output":
            cause, name = self._part_in_forward(starts)
        else:
            cause, name = self._part_in_backward(starts)
        if logic.is_blind:  # Without a reference run, logic cannot be told from precision.
            found.cause = "unknown" if cause == "logic" else cause
            return sentences.in_logic(found, matching, worst, name, None)
        found.cause = cause
        found.reference_explains = matching.pairings[0].tolerance
        return sentences.in_logic(found, matching, worst, name, logic.reference)

    def _tolerance_of_search(self, worst: PairedResult) -> float:
        """The gap below which two values are equal, in the search for where a result begins to differ.

        A difference may have grown on its way to the result, so this is a share of the result's gap. It stays above
        the noise of the reference runs.
        """
        if self.logic.reference == "float64":
            noise = SAME_IN_FLOAT64
        else:
            noise = thresholds.TIMES_SPREAD * thresholds.FLOAT32_NOISE
        at_its_start = self.matching.wide_gap(worst) / thresholds.MOST_GROWTH
        return min(SAME_IN_FLOAT32, max(noise, at_its_start))

    # Each `_part` method sets the places where the sides part. It gives the cause, and the name of a tensor to blame.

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
        """At the first values that differ, on the way to those that each side's search `starts` from."""
        from_a, from_b = self.matching.pairings
        first_a, first_b = origins.first_spoilt(from_a, starts[0]), origins.first_spoilt(from_b, starts[1])
        self.spoilt |= {("a", index) for index in first_a.spoilt} | {("b", index) for index in first_b.spoilt}
        parting_a = origins.traced_back(from_a, _with_twin(from_a, first_a, first_b))
        parting_b = origins.traced_back(from_b, _with_twin(from_b, first_b, first_a))
        index_a, index_b = _earliest(from_a, parting_a, parting_b), _earliest(from_b, parting_b, parting_a)
        self.spoilt |= {("a", index_a), ("b", index_b)}

        a, b = self.matching.sides
        value_a, value_b = a.values[index_a], b.values[index_b]
        self.found.places = [a.place(value_a.site), b.place(value_b.site)]
        self.found.arguments = origins.other_arguments(value_a, value_b)
        name = next((value.name for value in (value_a, value_b) if value.is_leaf), "")
        return origins.cause_of(self.matching.pairings, [index_a, index_b]), name

    def _part_in_backward(self, starts: list[list[int]]) -> tuple[Cause, str]:
        """At a recomputation that drew other random numbers, or else at the first derivative that differs."""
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
        """The rows of the table: forward's values and the outputs, backward's and the gradients, and the changes."""
        matching = self.matching
        pairs = table.trial_pairs(self.rounding.fault) if self.rounding.fault else []
        measured = []
        for results in (matching.outputs, matching.gradients[::-1]):
            if results:
                measured += self._inner_pairs(results[0].phase) + self._result_pairs(results)
        measured += self._result_pairs(matching.changes)
        if self.logic.is_blind:
            for pair in measured:
                pair.float32_gap = None
        return pairs + measured

    def _inner_pairs(self, phase: Phase) -> list[ValuePair]:
        parts_in_backward = bool(self.found.places) and self.found.places[0].phase != "forward"
        parts_here = parts_in_backward == (phase == "backward")
        inner = table.inner_pairs(self.matching, self.spoilt if parts_here else (), phase)
        # Of compiled code only the results are its own, and equal eager values would seem to vouch for it.
        if any(runs.compiled for runs in self.runs) and not any(pair.gap for pair in inner):
            return []
        return inner

    def _result_pairs(self, results: list[PairedResult]) -> list[ValuePair]:
        return [table.result_pair(self.matching, result, self.rounding.allowed(result)) for result in results]

    def _mark_place(self) -> None:
        """Mark the row where the runs part: the first at the place that differs, or else one in the same module."""
        pairs, places = self.found.pairs, self.found.places
        at_place = [pair for pair in pairs if pair.a in places or pair.b in places]
        modules = {(place.module, place.phase) for place in places}
        in_module = [pair for pair in pairs if any((end.module, end.phase) in modules for end in (pair.a, pair.b))]
        tolerance = self.matching.pairings[0].tolerance
        differing = [pair for pair in at_place or in_module if (pair.float32_gap or 0) > tolerance]
        if best := differing or at_place or in_module[-1:]:
            best[0].parts = True


def _with_twin(pairing: Pairing, mine: origins.Parting, theirs: origins.Parting) -> origins.Parting:
    """If a side's first differing value has no twin, the other side's first is taken for it, if the two are alike."""
    is_same_call = pairing.x.values[mine.first].site.call == pairing.y.values[theirs.first].site.call
    if mine.twin is None and is_same_call and pairing.same_shape(mine.first, theirs.first):
        return mine._replace(twin=theirs.first)
    return mine


def _earliest(pairing: Pairing, mine: origins.Parting, theirs: origins.Parting) -> int:
    """Where a side parts: at its own first differing value, or at the twin of the other side's, if that is earlier."""
    if theirs.twin is None:
        return mine.first
    if pairing.has_extra_rows:  # Among rows that the other side lacks, a side cannot see where it begins to differ.
        return theirs.twin
    return min(mine.first, theirs.twin)
