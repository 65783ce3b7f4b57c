"""Sizes beside and beyond an op's tiles, and 1. Each group of equal dimensions changes by itself."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...analysis.words import figure, listing
from ...model.thresholds import ALARMING
from ..attempts import OpAttempt
from ..conditions import Condition
from ..judging import size_of
from ..survey import OpSurvey
from .resizing import Resizer, Sizes

# Both are odd, and lie beyond the tiles and the greatest blocks that kernels tend to have.
_LONG, _VERY_LONG = 1103, 9001
_GROWTH_OF_ERROR = math.sqrt(_VERY_LONG / _LONG)  # Between the two, of a sum that rounds at each term.
_MOST_ELEMENTS = 1 << 21  # In one tensor, unless the example has more.
_SHORT = 64
_WHOLE_TILES = 128  # It leaves no remainder, which `size % BLOCK` takes for an empty last tile.
_LONGEST_CALL = 2.0  # Seconds. Triton's interpreter takes a millisecond or more for each program of a grid.


def try_sizes(survey: OpSurvey) -> None:
    SizeSearch(survey).run()


class SizeSearch:
    def __init__(self, survey: OpSurvey) -> None:
        self._survey = survey
        self._resizer = Resizer(survey.example, survey.structure)
        self._most_elements = max(_MOST_ELEMENTS, 2 * survey.first.largest)
        self._odd: dict[int, int] = {}  # The odd sizes that the op has taken.
        self._may_be_one: list[int] = []
        self._longest_known: dict[object, int] = {}

    def run(self) -> None:
        survey, resizer = self._survey, self._resizer
        for size, operand in resizer.fixed.items():
            survey.left_out.append(f"Other sizes than {size} for the dimensions that must match {operand.path}.")
        if resizer.with_ones:
            survey.left_out.append(f"Other sizes for the dimensions of size 1 in {listing(resizer.with_ones)}.")
        for size in resizer.groups:
            self._try_odd(size)
        for size in resizer.groups:
            if size > 1 and self._first_of(replace(survey.usual, has_extreme_values=True), [{size: 1}]):
                self._may_be_one.append(size)
        self._try_whole_tiles()
        survey.first_of(condition.labelled_with_dtype() for condition in resizer.not_square(survey.usual))
        self._try_odd_and_shifted()
        for size in resizer.groups:
            self._try_long(size)

    def _first_of(self, base: Condition, choices: Iterable[Sizes], rising: int = 0) -> OpAttempt | None:
        """`rising` is the size of the dimension along which the values grow, if they do."""
        fitting = (sizes for sizes in choices if self._resizer.elements(sizes) <= self._most_elements)
        resizer = self._resizer
        conditions = (
            resizer.rising(one, sizes, rising) for sizes in fitting for one in resizer.conditions(base, sizes)
        )
        return self._survey.first_of(condition.labelled_with_dtype() for condition in conditions)

    def _try_odd(self, size: int) -> None:
        """A little more than the example's, or if the op takes only multiples, one that is no power of two."""
        odd = size + 3 - size % 2
        if self._first_of(self._survey.usual, [{size: odd}]):
            self._odd[size] = odd
            return
        choices = [{size: size + 2}, {size: 3 * size}, self._resizer.with_multiples(size, 3), {size: 2 * size}]
        self._first_of(self._survey.usual, choices)

    def _try_odd_and_shifted(self) -> None:
        """Lanes of padding hold zeros, which show most beside values that are all of one sign."""
        survey = self._survey
        shifted = survey.structure.scalable(survey.example.activations)
        if not (self._odd and shifted):
            return
        shift = float(f"{3 * size_of(shifted[0].tensor):.1g}")
        names = listing([operand.path for operand in shifted])

        def with_shift(condition: Condition, sign: str) -> Condition:
            return replace(
                condition.then(shifted, f"{{0}} {sign} {shift}"),
                name=f"{condition.name}, shifted by {sign}{figure(shift)}",
                phrase=f"{condition.phrase}, and {names} shifted by {sign}{figure(shift)}",
                has_extreme_values=True,
            ).labelled_with_dtype()

        smaller = {size: (size // 2 | 1) + 2 if size > 8 else odd for size, odd in self._odd.items()}
        for sizes, sign in ((self._odd, "+"), (smaller, "-")):
            survey.first_of(with_shift(one, sign) for one in self._resizer.conditions(survey.sharp, sizes))

    def _grown(self, size: int, wanted: int) -> Iterator[Sizes]:
        """Ways to make a dimension long: odd, a multiple of what it was, and a power of two."""
        if size >= wanted:
            return
        others = self._making_room(size, wanted)
        length = min(wanted, (self._longest(size, others) - 1) | 1)
        if length < 2 * size or (wanted == _VERY_LONG and length < wanted):
            sentence = f"Far more than {size} in one dimension, which would take much memory."
            if wanted == _LONG and sentence not in self._survey.left_out:
                self._survey.left_out.append(sentence)
            return
        factor = math.ceil(length / size)
        yield others | {size: length}
        yield others | {size: factor * size}
        if self._growth_fits(multiples := self._resizer.with_multiples(size, factor)):
            yield others | dict(multiples)
        yield others | {size: 1 << (length - 1).bit_length()}

    def _making_room(self, size: int, wanted: int) -> dict[int, int]:
        """Smaller sizes for the other dimensions, where a long one would take too much memory or time."""
        resizer, others = self._resizer, {}
        if resizer.elements({size: wanted}) > self._most_elements:
            others = {other: _SHORT for other in resizer.groups if other > _SHORT}
        shape = resizer.first_shape
        if self._survey.first.is_interpreted and len(shape) > 2:  # All but the last dimension tend to be the grid.
            others |= {other: 1 for other in self._may_be_one if other in shape[:-1] and other != shape[-1]}
        others.pop(size, None)
        return others

    def _longest(self, size: int, others: Sizes) -> int:
        """How long a dimension can be. Scores grow with its square, which wide runs at ever twice the length reveal."""
        key = size, tuple(others.items())
        if key not in self._longest_known:
            self._longest_known[key] = self._measured_longest(size, others)
        return self._longest_known[key]

    def _measured_longest(self, size: int, others: Sizes) -> int:
        length, elements, power = size, max(self._survey.first.largest, 1), 1.0
        while length < _WHOLE_TILES or length == size:
            sizes = {**others, size: 2 * length}
            if max(self._resizer.elements(sizes), elements * 2**power) > self._most_elements and not others:
                return length
            condition = next(self._resizer.conditions(self._survey.as_given, sizes))
            longer = max(self._resizer.elements(sizes), self._survey.subject.largest_tensor(condition))
            power = max(1, math.ceil(math.log2(longer / elements) - 0.1))
            length, elements = 2 * length, longer
            if elements > self._most_elements:
                return length // 2
        return int(length * (self._most_elements / elements) ** (1 / power))

    def _try_whole_tiles(self) -> None:
        """In all dimensions at once, if that is quick and the op takes it."""
        usual = self._survey.usual
        whole = {size: _WHOLE_TILES for size in self._resizer.groups if size < _WHOLE_TILES and size % _SHORT}
        whole = {size: new for size, new in whole.items() if self._longest(size, {}) >= new}
        is_quick = bool(whole) and len(self._resizer.first_shape) <= 2 and self._growth_fits(whole)
        if is_quick and self._first_of(usual, [whole]):
            return
        for size in whole:
            self._first_of(usual, [{**self._making_room(size, _WHOLE_TILES), size: _WHOLE_TILES}])

    def _growth_fits(self, sizes: Sizes) -> bool:
        """Whether several dimensions can grow at once, if the largest tensor has them all."""
        growth = math.prod(new / old for old, new in sizes.items())
        return self._survey.first.largest * growth <= self._most_elements

    def _try_long(self, size: int) -> None:
        """In half precision, for the sums that are kept in it. Then in float32, where a slight error shows."""
        survey = self._survey
        attempt = self._first_of(survey.half, self._grown(size, _LONG))
        if attempt is None:
            return
        if _may_be_growing(attempt):
            self._first_of(survey.half, self._grown(size, _VERY_LONG))
        if attempt.seconds < _LONGEST_CALL:
            is_quick = attempt.seconds * _VERY_LONG / _LONG < _LONGEST_CALL
            lengths = (_VERY_LONG, _LONG) if is_quick else (_LONG,)
            self._first_of(survey.sharp, (sizes for length in lengths for sizes in self._grown(size, length)), size)


def _may_be_growing(attempt: OpAttempt) -> bool:
    """Whether an error may only have begun to show, as that of a sum which loses more with each term does."""
    if attempt.wrong:
        return all(wrong.deviation.excess < ALARMING for wrong in attempt.wrong)
    measured = [cell for cell in attempt.cells if cell.outcome == "right"]
    return any(_GROWTH_OF_ERROR * (cell.error or 0) > (cell.allowed or math.inf) for cell in measured)
