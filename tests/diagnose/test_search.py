"""The searches that diagnosis, repair, patches and plans share, on numbers alone."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ampexplore.analysis.search import find_boundary, prune, prune_once


def beyond(edge, tried, refused=()):
    def is_past(number):
        tried.append(number)
        return None if number in refused else number >= edge

    return is_past


@pytest.mark.parametrize("count", [1, 2, 3, 8, 21])
def test_each_boundary_is_found_in_the_fewest_tries(count):
    for edge in range(1, count + 1):
        tried = []
        assert find_boundary(0, count, beyond(edge, tried)) == (edge - 1, edge)
        assert len(tried) <= math.ceil(math.log2(count))
        assert set(tried) <= set(range(1, count))


@pytest.mark.parametrize(("guess", "first"), [(-5, 1), (3, 3), (50, 9)])
def test_a_guess_is_tried_first(guess, first):
    tried = []
    assert find_boundary(0, 10, beyond(7, tried), first_try=guess) == (6, 7)
    assert tried[0] == first


def test_what_cannot_be_tried_stays_within_the_boundary():
    assert find_boundary(0, 10, beyond(6, [], refused={5, 6})) == (4, 7)


def test_a_search_that_is_ended_gives_what_it_knows():
    tried = []
    assert find_boundary(0, 16, beyond(11, tried), may_go_on=lambda: len(tried) < 2) == (8, 12)


@given(st.lists(st.sets(st.integers(0, 19), min_size=1, max_size=4), min_size=1, max_size=3), st.integers(1, 10))
@settings(derandomize=True, database=None, max_examples=40)
def test_pruning_leaves_nothing_to_drop(cures, chunk):
    kept = set(prune(list(range(20)), lambda items: any(cure <= set(items) for cure in cures), chunk))
    assert kept in cures
    assert not any(cure < kept for cure in cures)


def test_one_pass_tries_each_item_once_and_the_last_first():
    tried = []

    def suffices(items):
        tried.append("".join(items))
        return "b" in items

    assert prune_once(list("abc"), suffices) == ["b"]
    assert tried == ["ab", "a", "b"]
