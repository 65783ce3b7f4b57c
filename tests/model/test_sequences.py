"""The two ways to pair the items of two sequences."""

from ampexplore.model.sequences import pairs_in_order, twins_by_count


def test_the_nth_item_of_a_key_is_the_twin_of_the_nth():
    twins = twins_by_count(["a1", "b1", "a2", "a3"], ["c7", "a7", "a8", "b7"], key=lambda item: item[0])
    assert twins == ["a7", "b7", "a8", None]


def test_pairing_in_order_passes_over_what_has_come_or_gone():
    assert pairs_in_order("axab", "xaby") == [(1, 0), (2, 1), (3, 2)]


def test_common_keys_are_paired_in_long_sequences_too():
    assert pairs_in_order("a" * 300, "b" + "a" * 300) == [(index, index + 1) for index in range(300)]
