"""Imports go down only, whether at the top of a file, in a function or for type checkers alone."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import pytest

import ampexplore

PACKAGE = Path(__file__).parent.parent / "ampexplore"
# From the top down. Those that share a floor do not import each other.
FLOORS = {
    "ampexplore": [
        "__main__ __init__",
        "cli magic",
        "api demo_model",
        "monitor view",
        "fixes comparing formats",
        "diagnose",
        "rerun",
        "recorder",
        "runtime",
        "analysis",
        "model",
        "errors progress _version",
    ],
    "ampexplore.recorder": ["stages", "decomposition compiled", "eager", "__init__"],
    "ampexplore.runtime": ["program", "autocast overrides", "emulation", "stats", "memory", "internals", "__init__"],
}
FILES = {path.relative_to(PACKAGE.parent).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}


def imported_by(file):
    """Our own files as their paths' parts, and other packages as their names'."""
    for node in ast.walk(ast.parse(FILES[file].read_text(encoding="utf-8"))):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            base = file[: -node.level] if getattr(node, "level", 0) else ()
            for alias in node.names:
                name = (*base, *".".join(filter(None, [getattr(node, "module", None), alias.name])).split("."))
                homes = (name, (*name, "__init__"), name[:-1], (*name[:-1], "__init__"))
                yield next((home for home in homes if home in FILES), name)


IMPORTS = {(file, other) for file in FILES for other in imported_by(file)}


def imports_within(folder):
    """The imports from one file or subfolder of a folder to another."""
    depth = folder.count(".") + 1
    for file, other in sorted(IMPORTS):
        if ".".join(file[:depth]) == ".".join(other[:depth]) == folder and file[depth] != other[depth]:
            yield file[depth], other[depth], f"{'.'.join(file)} imports {'.'.join(other)}"


@pytest.mark.parametrize("folder", FLOORS)
def test_imports_go_down(folder):
    floor = {name: number for number, names in enumerate(FLOORS[folder]) for name in names.split()}
    assert set(floor) == {file[folder.count(".") + 1] for file in FILES if ".".join(file).startswith(f"{folder}.")}
    found = list(imports_within(folder))
    assert found
    assert [sentence for one, other, sentence in found if floor[one] >= floor[other]] == []


@pytest.mark.parametrize("folder", sorted({".".join(file[:-1]) for file in FILES}))
def test_there_is_no_circle(folder):
    """A subfolder counts as one, so this covers both circles of files and circles of folders."""
    needs = defaultdict(set)
    for one, other, _ in imports_within(folder):
        needs[one].add(other)
    graphlib.TopologicalSorter(needs).prepare()  # Its error names the circle.


def test_what_a_saved_capture_needs_imports_no_torch():
    users = {file[1] for file, other in IMPORTS if other[0] == "torch"}
    assert "runtime" in users and users.isdisjoint({"model", "analysis", "view", "errors", "progress"})


def test_views_read_plain_data_alone():
    used = {other[1] for file, other in IMPORTS if file[1] == "view" and other[0] == "ampexplore"}
    assert used <= {"view", "analysis", "model", "errors", "progress", "_version"}


def test_no_folder_hides_a_public_name():
    assert {file[1] for file in FILES}.isdisjoint(ampexplore.__all__)
