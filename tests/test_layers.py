"""The shape of the source: imports go down only, torch's private API is used from one folder, and names are unique.

An import counts wherever it stands: at the top of a file, in a function, or for type checkers alone.
"""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import ampexplore

PACKAGE = Path(__file__).parent.parent / "ampexplore"
# From the top down. Those that share a floor do not import each other.
FLOORS = {
    "ampexplore": [
        "__main__ __init__",
        "cli magic",
        "api demo_model",
        "monitor ops view",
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
TREES = {file: ast.parse(path.read_text(encoding="utf-8")) for file, path in FILES.items()}


def imported_by(file):
    """Our own files as their paths' parts, and other packages as their names'."""
    for node in ast.walk(TREES[file]):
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


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for file, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(".".join(file))
    assert "Node" in homes
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}


# Private attributes that we use and do not define, and that are not torch's. Most belong to named tuples.
NOT_TORCHS = {
    *"_asdict _field_defaults _fields _make _replace".split(),
    *"_getframe _target _actions _option_string_actions".split(),  # sys, threading and argparse
    *"_filename_map _render_traceback_ _repr_mimebundle_".split(),  # IPython and ipywidgets
}


def is_private(name):
    return name.startswith("_") and name != "_" and not name.endswith("__")


def methods_in(tree):
    classes = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    return [member for kind in classes for member in kind.body if isinstance(member, ast.FunctionDef)]


def own_lookups(tree):
    """Each `self.name` within a method. Elsewhere, as in a hook, `self` may be an object of torch's."""
    lookups = (node for method in methods_in(tree) for node in ast.walk(method) if isinstance(node, ast.Attribute))
    return {node for node in lookups if ast.unparse(node.value) in ("self", "cls", "super()")}


def attributes_defined_in(tree):
    names = {method.name for method in methods_in(tree)}
    names |= {node.attr for node in own_lookups(tree) if isinstance(node.ctx, ast.Store)}
    for kind in ast.walk(tree):
        for member in kind.body if isinstance(kind, ast.ClassDef) else ():
            if isinstance(member, (ast.Assign, ast.AnnAssign)):
                targets = member.targets if isinstance(member, ast.Assign) else [member.target]
                names |= set(map(ast.unparse, targets))
    return names


def attributes_of_torchs_objects():
    """A class of ours may have one of these too, which must not excuse `tensor._version`."""
    linear = torch.nn.Linear(1, 1, device="meta")
    things = [linear, linear.weight, torch.UntypedStorage, torch.ops.aten.mm.default, torch.fx.Node, torch.fx.Graph()]
    things += [torch.optim.SGD(linear.parameters()), torch.amp.GradScaler("cpu"), torch.autocast("cpu")]
    return {name for thing in things for name in dir(thing)}


def private_imports(node):
    """The private names of torch's that an import brings in. `C` is what `internals/` calls `torch._C`."""
    for alias in node.names:
        path = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
        path = [part for part in path if part]
        is_torchs = path[0] == "torch" and not getattr(node, "level", 0)
        is_for_internals = path[-2:] in (["compat", "C"], ["lookup", "private"])
        if is_for_internals or (is_torchs and any(map(is_private, path))):
            yield ".".join(path)


def attribute_read_by(node):
    """The object and the name in `thing.name` or in `getattr(thing, "name")` and its kin, or None."""
    if isinstance(node, ast.Attribute):
        return node.value, node.attr
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr", "delattr", "patched"):
        thing, name = node.args[:2]
        if isinstance(name, ast.Constant):
            return thing, name.value
    return None


def key_read_by(node):
    """The name in `table["name"]`, `table.get("name")` or `"name" in table`, as the table may be `vars(thing)`."""
    match node:
        case ast.Subscript(slice=ast.Constant(name)) | ast.Compare(ast.Constant(name), [ast.In() | ast.NotIn()]):
            return name
        case ast.Call(ast.Attribute(attr="get"), [ast.Constant(name), *_]):
            return name
    return None


def private_uses(tree, ours, torchs):
    """Where a file uses a private name that may be torch's, given the attributes that are `ours` and `torchs`.

    Two kinds of name are data, and do not count: that of an op, and a target in `hook_points.TARGETS`.
    """
    on_self = own_lookups(tree)
    from_torch = {"torch"}
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            yield from ((node.lineno, path) for path in private_imports(node))
            for alias in node.names:
                if (getattr(node, "module", None) or alias.name).split(".")[0] == "torch":
                    from_torch.add(alias.asname or alias.name)
    for node in ast.walk(tree):
        if (key := key_read_by(node)) in torchs and is_private(key):
            yield node.lineno, repr(key)
        if not (read := attribute_read_by(node)) or not is_private(read[1]):
            continue
        owner, name = ast.unparse(read[0]), read[1]
        if owner in ("aten", "torch.ops.aten"):
            continue
        is_on_torch = owner.split(".")[0] in from_torch
        is_unknown = name not in ours and name not in NOT_TORCHS
        may_be_torchs = name in torchs and node not in on_self
        if is_on_torch or is_unknown or may_be_torchs:
            yield node.lineno, f"{owner}.{name}"


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ("import torch._dynamo.config", 1),
        ("from torch.utils import _pytree as pytree", 1),
        ("from torch.overrides import TorchFunctionMode, _pop_mode", 1),
        ("from ..internals.compat import C", 1),
        ("import torch as t; t.autograd._ours", 1),
        ("from torch import nn; nn.Module._ours", 1),
        ("op._schema", 1),
        ("getattr(node, '_forward_cls', None)", 1),
        ("tensor._version", 1),
        ("vars(tensor).get('_version')", 1),
        ("def hook(self): self._enabled = True", 1),
        ("class Ours:\n def read(self, other): return self._version, other._ours", 0),
        ("torch.ops.aten._to_copy.default; torch.__version__; row._replace(x=1)", 0),
    ],
)
def test_private_uses_are_told_from_others(source, count):
    assert len(list(private_uses(ast.parse(source), ours={"_ours", "_version"}, torchs={"_version"}))) == count


def test_torchs_private_api_is_used_from_one_folder():
    """Give a new use a name in `runtime/internals/`, in the file of its subject."""
    ours = set().union(*map(attributes_defined_in, TREES.values()))
    torchs = attributes_of_torchs_objects()
    inside, outside = [], []
    for file, tree in TREES.items():
        uses = [f"{'/'.join(file)}.py:{line} {name}" for line, name in private_uses(tree, ours, torchs)]
        (inside if file[1:3] == ("runtime", "internals") else outside).extend(uses)
    assert inside
    assert outside == []
