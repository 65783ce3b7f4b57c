"""Where the compiled code differs from the eager code."""

from __future__ import annotations

from collections.abc import Iterator

from .facts import Facts, Lead

CHECKS = ("compile-fails", "compile-backward-autocast", "compile-dtype-differs", "compile-result-differs")


def check(facts: Facts) -> Iterator[Lead]:
    yield from ()
