"""Pairs the calls of two runs by call site, also where the code was edited in between."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from itertools import groupby

from ...model.sequences import pairs_in_order, twins_by_count
from ..links import spelling
from .work import Work, Works

Pair = tuple[Work | None, Work | None]
Key = Callable[[Work], Hashable]


def align(a: Works, b: Works) -> list[Pair]:
    """Every call of either side with its counterpart, if it has one, in execution order.

    The surest keys go first. Each pass sees only the calls that the earlier ones have left.
    """
    aligner = _Aligner(a, b)
    aligner.pair_by(lambda work: (_line(work), *_role(work)), same_number=True)
    aligner.pair_by(lambda work: (_line(work), *_role(work), _shape(work)))
    aligner.pair_by(lambda work: (_line(work), *_role(work)))
    aligner.pair_by(lambda work: (work.text, *_role(work)))
    aligner.pair_by(lambda work: (work.text, _name(work)), same_number=True)
    aligner.pair_split_calls(across_modules=True)
    aligner.pair_split_calls(across_modules=False)
    aligner.pair_edited(_role)
    aligner.pair_edited(lambda work: (_name(work), _shape(work)))
    pairs: list[Pair] = [*aligner.pairs, *((work, None) for work in aligner.left)]
    pairs += [(None, work) for work in aligner.right]
    twins, ours, theirs = dict(aligner.pairs), a.derivatives(), b.derivatives()
    for forward, backward in ours.items():  # A second derivative comes after the first.
        twin = theirs.pop(twins[forward], None) if forward in twins else None
        pairs.append((backward, twin))
        twins |= {backward: twin} if twin else {}
    return _in_order(pairs + [(None, work) for work in theirs.values()])


def _name(work: Work) -> Hashable:
    return work.call.phase, spelling(work.call, work.nodes)


def _role(work: Work) -> tuple[Hashable, ...]:
    return work.call.module, _name(work)


def _line(work: Work) -> Hashable:
    return work.text and (work.call.site, work.text)


def _shape(work: Work) -> Hashable:
    return next((value.numel for value in work.main.outputs), None)


class _Aligner:
    """`left` and `right` are the calls that have no counterpart yet."""

    def __init__(self, a: Works, b: Works) -> None:
        self._sides = a, b
        self.left, self.right = list(a.written), list(b.written)
        self.pairs: list[tuple[Work, Work]] = []

    def pair_by(self, key: Key, same_number: bool = False) -> None:
        """Pair calls by count. With `same_number`, only those whose key is as frequent on both sides."""
        ours = self.left
        if same_number:
            on_left, on_right = Counter(map(key, self.left)), Counter(map(key, self.right))
            ours = [work for work in ours if on_left[key(work)] == on_right[key(work)]]
        twins = twins_by_count(ours, self.right, key)
        self.pairs += [(work, twin) for work, twin in zip(ours, twins, strict=True) if twin]
        self._drop({work for pair in self.pairs for work in pair})

    def pair_split_calls(self, across_modules: bool) -> None:
        """One side may run as one call what the other runs as many: attention, or a fused transformer layer."""
        unpaired = {*self.left, *self.right}
        modules = {(_line(work), work.call.module) for work in unpaired}

        def place(work: Work) -> Hashable:
            parts = work.call.module.split(".")
            around = (".".join(parts[:end]) for end in range(0 if across_modules else len(parts), len(parts) + 1))
            return work.call.phase, _line(work), next(module for module in around if (_line(work), module) in modules)

        def stretches(side: Works) -> dict[Hashable, list[list[Work]]]:
            found = defaultdict(list)
            for where, group in groupby(side.written, lambda work: work in unpaired and place(work)):
                stretch = list(group)
                if where and any(work.dtype for work in stretch):
                    found[where].append(stretch)
            return found

        a, b = self._sides
        theirs = stretches(b)
        for where, ours in stretches(a).items():
            if len(ours) == len(theirs[where]):
                for left, right in zip(ours, theirs[where], strict=True):
                    self.pairs.append((a.merge(left), b.merge(right)))
                    unpaired -= {*left, *right}
        self._drop({*self.left, *self.right} - unpaired)

    def pair_edited(self, key: Key) -> None:
        """Pair, in order, the calls on lines that the other side lacks."""
        texts_a, texts_b = ({work.text for work in side.written} for side in self._sides)
        ours = [work for work in self.left if work.text not in texts_b]
        theirs = [work for work in self.right if work.text not in texts_a]
        # The sides may be two large models that share no line.
        positions = pairs_in_order(list(map(key, ours)), list(map(key, theirs)), quickly=True)
        self.pairs += [(ours[i], theirs[j]) for i, j in positions]
        self._drop({work for pair in self.pairs for work in pair})

    def _drop(self, paired: set[Work]) -> None:
        self.left, self.right = ([work for work in side if work not in paired] for side in (self.left, self.right))


def _in_order(pairs: list[Pair]) -> list[Pair]:
    """Side a's order. A call that only b has goes before the next one that both have."""

    def position(work: Work) -> int:
        return work.run.position[work.main]

    places: dict[Pair, tuple[float, int]] = {(a, b): (position(a), 0) for a, b in pairs if a}
    following = float("inf")
    for a, b in sorted(((a, b) for a, b in pairs if b), key=lambda pair: -position(pair[1])):
        if a:
            following = min(following, position(a))
        else:
            places[a, b] = following - 0.5, position(b)
    return sorted(pairs, key=places.__getitem__)
