"""One fault of graded size, at a random line of a real architecture, is blamed on that line."""

import itertools

import planted
import pytest

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("count", [4, pytest.param(200, marks=pytest.mark.slow)])
def test_the_line_of_a_planted_fault_comes_first(count, monkeypatch):
    monkeypatch.setattr("ampexplore.fixes.findings.add_patches", lambda _: None)  # They have their own tests.
    outcomes = (planted.try_one(seed) for seed in itertools.count())
    counted = list(itertools.islice((outcome for outcome in outcomes if outcome.counts), count))
    misses = [outcome.description for outcome in counted if not outcome.is_first]
    notes = sum(outcome.is_first and outcome.severity == "note" for outcome in counted)
    print(f"The line is first in {count - len(misses)} of {count}, and {notes} of those are notes.", *misses, sep="\n")
    assert len(misses) <= 0.05 * count
