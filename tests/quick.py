"""The tests that `make quick` runs. A rule chooses them, so a new file of tests takes part by itself.

Each file gives the first case of its first two tests, so put a file's plainest tests first. Tests that need a browser,
the virtual GPU or a download are left out. A test that is marked `quick` runs in any case.
"""

from collections import defaultdict

TESTS_OF_EACH_FILE = 2
COSTLY_FIXTURES = {"browser", "virtual_environment", "pretrained"}


def choose(items):
    """Return those of pytest's items that belong to the subset, in their order."""
    chosen = []
    taken = defaultdict(set)
    for item in items:
        of_this_file = taken[item.path]
        is_early = len(of_this_file) < TESTS_OF_EACH_FILE and item.originalname not in of_this_file
        is_cheap = COSTLY_FIXTURES.isdisjoint(item.fixturenames)
        if item.get_closest_marker("quick") or (is_early and is_cheap):
            chosen.append(item)
            of_this_file.add(item.originalname)
    return chosen
