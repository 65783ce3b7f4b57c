"""Data flows one way: trace -> model -> analysis -> view."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "ampexplore"
MAY_IMPORT = {
    "model": {"model", "errors"},
    "analysis": {"model", "analysis"},
    "trace": {"model", "analysis", "trace", "errors", "progress"},
    "view": {"model", "analysis", "view", "progress"},
}


def imports(path):
    """What a file imports at run time, as dotted names."""
    package = path.relative_to(PACKAGE.parent).parts[:-1]
    waiting = [ast.parse(path.read_text(encoding="utf-8"))]
    for node in waiting:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            yield from (".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            waiting += ast.iter_child_nodes(node)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_follow_the_layers(layer):
    found = [(path.name, name) for path in (PACKAGE / layer).rglob("*.py") for name in imports(path)]
    ours = [(file, name) for file, name in found if name.startswith("ampexplore.")]
    assert ours
    assert [(file, name) for file, name in ours if name.split(".")[1] not in {*MAY_IMPORT[layer], "__version__"}] == []
    assert layer == "trace" or [(file, name) for file, name in found if name.split(".")[0] == "torch"] == []
