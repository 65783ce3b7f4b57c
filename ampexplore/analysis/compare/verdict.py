"""Decides whether two runs differ by more than rounding, and asks for the further runs that this takes."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ...model.comparison import Cause, Compared, Letter, Place, ValuePair
from ...model.dtypes import HALVES, is_float
from ...model.graph import Failure
from ...model.miscompilation import Miscompilation
from ..diff import sides as diff_sides
from . import limits, origins, sentences, table
from .results import Matching, Result
from .rows import gap, ratio
from .side import Runs, Side

_AGREES = 2e-5  # Two float32 values that were computed in another order are closer than this.
_SURELY_LOGIC = {"forward": 1e-3, "backward": 0.05}  # A gap in float32 that needs no check in float64.
_RUINED_GRADIENT = 0.3


def compare(a: Runs, b: Runs) -> Compared:
    labels = diff_sides.labels(diff_sides.Side(a.recording), diff_sides.Side(b.recording))
    compiles = [runs.recording.uses_compile for runs in (a, b)]
    if compiles[0] != compiles[1] and labels == ("a", "b"):
        labels = ("compiled", "eager") if compiles[0] else ("eager", "compiled")
    titles = [runs.recording.title for runs in (a, b)]
    if labels != ("a", "b"):
        titles = [f"{title} ({label})" for title, label in zip(titles, labels, strict=True)]
    found = Compared((titles[0], titles[1]), labels, (a.sources, b.sources))
    if not _one_raises(found, a, b):
        _Judge(found, a, b).decide()
    found.notes += [note for runs in (a, b) for note in runs.notes]
    found.notes = list(dict.fromkeys(found.notes))
    return found


def _one_raises(found: Compared, a: Runs, b: Runs) -> bool:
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


def _place_of(failure: Failure, runs: Runs, letter: Letter) -> Place:
    recorded = runs.recording.stages["eager"].failure
    node = runs.recording.by_id.get(recorded.node_id or "") if recorded else None
    module, call = (node.call.module, node.call.name) if node else ("", "")
    file, line = failure.site or (None, None)
    return Place(module, call, file, line, failure.phase, letter)


class _Judge:
    """`blur` says why a difference in logic as small as rounding could not be seen, if that is so."""

    def __init__(self, found: Compared, a: Runs, b: Runs) -> None:
        self.found, self.runs, self.formats = found, (a, b), [a.format, b.format]
        self.format = limits.coarsest(self.formats)
        self.thresholds = limits.thresholds(self.format)
        self.spoilt: set[tuple[str, int]] = set()
        self.remarks: list[str] = []
        self.other_arguments = ""
        self.reference, self.blur = "float32", sentences.no_reference(a, b)
        self.is_blind = bool(self.blur)
        for runs, letter in ((a, "a"), (b, "b")):
            if not any(value.role == "output" for value in runs.given.values):
                raise ValueError(f"The outputs cannot be matched: {letter} returns no tensor or float.")
        if self.is_blind:
            self.matching = Matching(self.runs, (a.given, b.given), self.thresholds.harmless)
        else:
            self.matching = Matching(self.runs, (a.float32, b.float32), _AGREES)
            if blur := self._blur():
                self.blur = blur
                self.matching = Matching(self.runs, (a.float32, b.float32), self.thresholds.harmless)

    def decide(self) -> None:
        found, matching = self.found, self.matching
        floats = [result for result in matching.outputs if result.is_float]
        found.rel_error = ratio(*matching.sums(floats or matching.outputs))
        found.grad_error = ratio(*matching.sums(matching.gradients)) if matching.gradients else None
        is_identical = all(map(matching.is_identical, matching.outputs + matching.gradients))
        differing = self._differing_in_logic()
        fault = None
        if is_identical:
            found.verdict, first = "identical", sentences.identical(self.matching)
            if differing:
                self.remarks.append(sentences.hidden_by_rounding(self.matching, differing[0]))
        elif differing:
            first = self._blame_logic(differing)
        else:
            first, fault = self._judge_rounding()
        found.pairs, found.reference = self._pairs(fault), self.reference
        self._mark_place()
        found.notes += [first, *self.remarks, *sentences.caveats(self.matching, self.blur, found)]

    def _blur(self) -> str:
        pairing = self.matching.pairings[0]
        for index, match in pairing.leaves.items():
            mine, theirs = pairing.x.values[index], pairing.y.values[match.other]
            is_rounded = _AGREES < (pairing.gap(index, match) or 0) < limits.roundoff(self.format)
            if mine.dtype != theirs.dtype and is_rounded:
                return f"{mine.name or 'a tensor'} is {mine.dtype} in a and {theirs.dtype} in b"
        leak = next(filter(None, (runs.float32.leak for runs in self.runs)), None)
        is_off = any(self.matching.wide_gap(result) > _AGREES for result in self.matching.outputs)
        return f"`{leak}` stays in half precision in the float32 run" if leak and is_off else ""

    def _differing_in_logic(self) -> list[Result]:
        """Outputs if any, else gradients. Where float32's own rounding may be the cause, float64 decides."""
        matching = self.matching
        if self.blur:
            most = {"forward": self.thresholds.harmless, "backward": self.thresholds.grad_tolerance}
            return _first_phase(
                [r for r in matching.outputs + matching.all_gradients if matching.wide_gap(r) > most[r.phase]]
            )
        # Rounding errors add up like a random walk.
        noise = 1e-6 * max(1.0, min(len(side.values) for side in matching.sides) / 200) ** 0.5
        least = {"forward": noise, "backward": 20 * noise}
        doubtful = [r for r in matching.outputs + matching.gradients if matching.wide_gap(r) > least[r.phase]]
        sure = [
            result
            for result in _first_phase(doubtful)
            if matching.wide_gap(result) > _SURELY_LOGIC[result.phase] and min(matching.errors(result)) < 0.3
        ]
        if not doubtful or (sure and all(name in HALVES for name in self.formats)):
            return _first_phase(doubtful)
        wide = self.runs[0].float64()
        wider = wide and not wide.failure and self.runs[1].float64()
        if not (wide and wider) or wider.failure:
            if not sure:
                self.remarks.append("The code could not run in float64, which tells float32's rounding from logic.")
            most = {"forward": 10 * noise, "backward": _SURELY_LOGIC["backward"] / 10}
            return _first_phase([result for result in doubtful if matching.wide_gap(result) > most[result.phase]])
        self.reference, self.matching = "float64", (matching := Matching(self.runs, (wide, wider), _AGREES))
        in_float32 = {
            phase: [side.stacked(side.aligned(side.runs.float32), kind) for side in matching.sides]
            for phase, kind in (("forward", "rows"), ("backward", "gradient"))
        }
        least = {"forward": 1e-6, "backward": 2e-5}
        return _first_phase(
            [
                result
                for result in matching.outputs + matching.gradients
                if matching.wide_gap(result) > least[result.phase]
                if matching.wide_gap(result) > min(2 * min(matching.errors(result, in_float32[result.phase])), 0.5)
            ]
        )

    def _blame_logic(self, differing: list[Result]) -> str:
        found, matching = self.found, self.matching
        worst = max(differing, key=matching.wide_gap)
        if not self.blur:
            finest = 5e-7 if self.reference == "float64" else 3e-6
            matching.pair_within(min(_AGREES, max(finest, matching.wide_gap(worst) / 50)))
        starts = [[index for result in differing for index in result.values[side]] for side in (0, 1)]
        cause, name = self._part_in_forward(starts) if worst.phase == "forward" else self._part_in_backward(starts)
        found.cause = "unknown" if self.is_blind and cause == "logic" else cause
        found.reference_explains = None if self.is_blind else matching.pairings[0].tolerance
        said = sentences.in_logic(found, matching, worst, name, None if self.is_blind else self.reference)
        return f"{said} {self.other_arguments}".rstrip()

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

    def _judge_rounding(self) -> tuple[str, Miscompilation | None]:
        """The sides compute the same, so the gap comes from rounding or from the compiler."""
        found, matching = self.found, self.matching
        results = [result for result in matching.outputs if result.is_float] + matching.all_gradients
        results += [result for result in matching.gradients if matching.gap(result) > _RUINED_GRADIENT]
        results = results or list(self._before_first_flip())
        self._find_closer(results)
        suspects = [] if self.is_blind else [r for r in results if matching.gap(r) > self._limit(r)]
        if self.is_blind and any(runs.compiled for runs in self.runs):
            suspects = [result for result in results if matching.gap(result) > self.thresholds.tolerance]
        faults = [runs.miscompilation(bool(suspects)) if runs.compiled else None for runs in self.runs]
        if faults[0] and faults[1] and faults[0].site == faults[1].site and not suspects:
            faults = [None, None]
        for side, fault in zip(matching.sides, faults, strict=True):
            if fault:
                found.cause = "random" if fault.random else "compiler"
                found.places = [side.place(fault.site, fault.phase)] if fault.site else []
                return sentences.miscompiled(found, side.letter, fault), fault
        is_lopsided = len(set(self.formats)) > 1
        for result in [] if self.is_blind else results:
            gross = is_lopsided and result.phase == "forward" and matching.gap(result) > self.thresholds.ruinous
            if (gross or result in suspects) and (said := self._blame_rounding(result)):
                return said, None
        found.verdict = "rounding"
        if flip := next(self._flips(), None):
            self.remarks.append(sentences.flipped(found, flip[0].place(flip[0].values[flip[1]].site)))
        limit = max((self._limit(result) for result in results if result.phase == "forward"), default=None)
        return sentences.rounding(found, matching, limit, None if self.is_blind else self.reference), None

    def _limit(self, result: Result) -> float:
        if self.is_blind:
            return self.thresholds.harmless if result.phase == "forward" else self.thresholds.grad_tolerance
        limit = limits.explained(self.formats, self.matching.errors(result), result.phase)
        return limit * (limits.TIMES_ORDINARY if result.elements < limits.FEW_ELEMENTS else 1)

    def _blame_rounding(self, result: Result) -> str | None:
        """None if the gap is ordinary after all."""
        found, matching = self.found, self.matching
        apart, limit = matching.eager_gap(result), self._limit(result)
        if apart < matching.gap(result) / 3:
            if all(runs.is_live for runs in self.runs if runs.compiled):
                return None
            found.cause = "compiler"
            return sentences.compiled_in_file(matching, result)
        errors = matching.errors(result, [side.layers(result.phase).given for side in matching.sides])
        side, error = max(zip(matching.sides, errors, strict=True), key=lambda pair: pair[1])
        is_output = result.phase == "forward" and error < math.inf and side.runs.format in HALVES
        if is_output and ("float32" in self.formats or result.elements < limits.FEW_ELEMENTS):
            sensitivity = side.runs.sensitivity(side.runs.format)
            if apart <= (limit := max(limit, self.thresholds.tolerance if sensitivity is None else 5 * sensitivity)):
                self.remarks.append(sentences.sensitive(side.letter, side.runs.format, sensitivity))
                return None
        culprit = side.runs.culprit() if is_output else None
        if culprit and (culprit.share > 0.75 if culprit.left is None else culprit.left < 0.4):
            site = culprit.site
        else:
            gross = self.thresholds.ruinous if result.phase == "forward" else self.thresholds.grad_tolerance
            if apart <= limit or apart <= min(gross, 2.5 * limit):
                self.remarks.append(sentences.no_single_line(side.letter, side.runs.is_live and is_output))
                return None
            culprit, own = None, result.values[side.letter == "b"]
            if len(own) > 1 and result.phase == "backward":
                worst = max(matching.gradients, key=lambda part: matching.sums([part])[0])
                own = worst.values[side.letter == "b"]
            least = min(error, 1e30) / 2 if error == math.inf else max(min(error, 1) / 4, min(limit, error / 2))
            site = origins.first_inexact(side, own, least, result.phase)
        found.cause, found.places = "precision", [side.place(site, result.phase)]
        pairing = matching.pairings[side.letter == "b"]
        at_site = (index for index, value in enumerate(side.values) if value.site == site and not value.role)
        if twin := pairing.twins.get(next(at_site, -1)):
            found.places.append(pairing.y.place(pairing.y.values[twin.other].site, result.phase))
        return sentences.in_precision(found, matching, result, limit, culprit, self.reference)

    def _find_closer(self, results: list[Result]) -> None:
        matching = self.matching
        apart = [result for result in results if not matching.is_identical(result)]
        if apart and not self.blur:
            worst = max(_first_phase(apart), key=matching.gap)
            one, two = matching.errors(worst)
            self.found.closer = None if one == two else "a" if one < two else "b"
            self.remarks.append(sentences.closer(worst, one, two, self.reference))

    def _flips(self) -> Iterator[tuple[Side, int]]:
        """The integers and booleans that are made from activations, and that rounding has changed."""
        pairing = self.matching.pairings[self.matching.pairings[0].has_extra_rows]
        x, y = pairing.x, pairing.y
        for index, value in enumerate(x.values):
            twin = pairing.twins.get(index)
            if is_float(value.dtype) or not (twin and x.from_weights[index] and pairing.agrees(index, twin)):
                continue
            if (gap(x.forward.given[x.span(index)], y.forward.given[twin.rows]) or 0) > 1e-6:
                yield x, index

    def _before_first_flip(self) -> Iterator[Result]:
        """Where all outputs are choices, such as tokens, the numbers that the first differing one was made from."""
        side, end = next(self._flips(), (self.matching.sides[0], len(self.matching.sides[0].values)))
        pairing = self.matching.pairings[side.letter == "b"]
        for index in reversed(range(end)):
            value = side.values[index]
            match = pairing.counterpart(index) if is_float(value.dtype) and side.from_weights[index] else None
            if match and not np.isnan(pairing.y.forward.given[match.rows]).any():
                yield self.matching.result(pairing, index, match, f"the result of `{value.site.call}`", "forward")
                return

    def _pairs(self, fault: Miscompilation | None) -> list[ValuePair]:
        matching, pairs = self.matching, []
        in_backward = bool(self.found.places) and self.found.places[0].phase != "forward"
        for results in (matching.outputs, matching.gradients[::-1]):
            if results:
                phase = results[0].phase
                inner = table.inner_pairs(matching, self.spoilt if in_backward == (phase == "backward") else (), phase)
                # Of compiled code only the results are its own, and equal eager values would seem to vouch for it.
                is_hollow = any(runs.compiled for runs in self.runs) and not any(pair.gap for pair in inner)
                pairs += [] if is_hollow else inner
                pairs += [table.result_pair(matching, result, self._limit(result)) for result in results]
        if self.is_blind:
            for pair in pairs:
                pair.float32_gap, pair.explained = None, max(pair.explained, self.thresholds.harmless)
        return table.trial_pairs(fault) + pairs if fault else pairs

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


def _first_phase(results: list[Result]) -> list[Result]:
    """Gradients must differ where outputs do."""
    return [result for result in results if result.phase == "forward"] or results
