"""What release 414131f made public keeps working. Additions pass; removals and changes fail.

files/release.json is what this file prints when it runs with that release first on PYTHONPATH.
"""

import contextlib
import importlib
import inspect
import io
import json
import tempfile
from pathlib import Path

import pytest
import torch
from anywidget import AnyWidget

import ampexplore as ax
from ampexplore import cli, magic
from ampexplore.analysis.checks import CHECKS

PINNED = Path(__file__).parent / "files" / "release.json"
FILE = str(PINNED.with_name("format-1.ampx"))
SCRIPT = "import torch\ntorch.nn.Linear(32, 32)(torch.ones(2, 32)).sum().backward()\n"
# Removed on purpose. CHANGELOG.md gives the upgrade step for each.
REMOVED = {"Capture.accuracy[headroom]", "Guard.headroom[headroom]"}
PROTOCOLS = ("__call__", "__len__", "_repr_html_", "_ipython_display_")


def signature(name, fn):
    """A fact for each parameter. The count of required ones catches an addition that breaks old calls."""
    parameters = [p for p in inspect.signature(fn).parameters.values() if p.name != "self"]
    yield f"{name} requires {sum(p.default is p.empty for p in parameters)}"
    for position, p in enumerate(parameters):
        place = "" if p.kind is p.KEYWORD_ONLY else f" at {position}"
        yield f"{name}({p.replace(annotation=p.empty)}){place}"


def members(name, thing, base=object):
    for member in sorted({*dir(thing), *PROTOCOLS} - set(dir(base))):
        if (member in PROTOCOLS or not member.startswith("_")) and hasattr(thing, member):
            yield f"{name}.{member}"
            if inspect.ismethod(value := getattr(thing, member)) and not member.startswith("_"):
                yield from signature(f"{name}.{member}", value)


def columns(name, table):
    yield from (f"{name}[{column}]" for column in table.columns)
    yield from (f"{name}.attrs[{key}]" for key in table.attrs)


def keys(name, data):
    for part in data if isinstance(data, list) else ():
        yield from keys(name, part)
    for key, part in data.items() if isinstance(data, dict) else ():
        yield f"{name} {key}"
        yield from keys(f"{name} {key}", part)


def flags(name, parser):
    for action in parser._actions:
        for flag in action.option_strings or [action.dest]:
            nargs = None if action.nargs == "?" else action.nargs  # What may be left out may still be given.
            yield f"{name} {flag} nargs={nargs} default={action.default}"
            yield from (f"{name} {flag} {choice}" for choice in action.choices or ())
        for command, own in action.choices.items() if isinstance(action.choices, dict) else ():
            yield from flags(f"{name} {command}", own)


def overflowing():
    model = torch.nn.Linear(4, 4)
    torch.nn.init.constant_(model.weight, 300.0)
    return model, torch.full((2, 4), 300.0)


def names():
    for name in ax.__all__:
        yield f"ax.{name}"
        if not isinstance(thing := getattr(ax, name), type):
            yield from signature(f"ax.{name}", thing)
    yield from signature("ax.Finding", ax.Finding)
    yield from (f"ax.StaleCapture is {base.__name__}" for base in ax.StaleCapture.__mro__)
    yield from (f"ax.{name}" for name in ("__version__", "load_ipython_extension") if hasattr(ax, name))
    yield from signature("demo_model.build", importlib.import_module("ampexplore.demo_model").build)
    yield from (f"check {name}" for name in CHECKS)


def results():
    run = ax.capture(*overflowing(), dtype="float16")
    repair, found = run.repair(), run.diagnose()
    tree, diff = run.decompose("e0"), ax.diff(run, ax.capture(*overflowing(), dtype="bfloat16"))
    guard = ax.watch(torch.sum, headroom_every=1)
    guard(torch.ones(2, dtype=torch.float16))
    things = {"Capture": run, "Finding": found[0], "Repair": repair, "Diff": diff, "Decomposition": tree}
    for name, thing in {**things, "Guard": guard, "Plot": guard.plot()}.items():
        yield from members(name, thing)
    yield from members("findings", found, list)
    for name in ("sites", "alternatives"):
        yield from (f"Repair.{name}.{field}" for field in getattr(repair, name)[0]._fields)
    yield from (f"stage {name}" for name in run.stages)
    loaded = ax.load(FILE)
    tables = [run.table, run.saved_tensors, run.accuracy, run.gradient_errors, loaded.graph_breaks, loaded.backend_ops]
    for table in (*tables, tree.table, tree.modes, tree.registrations, diff.table, guard.headroom):
        yield from columns(table.__qualname__, table())
    yield from columns("policy", ax.policy("cuda"))


def linear_capture(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(32, 32))
    return ax.capture(model, torch.ones(2, 32), dtype="bfloat16")


def comparisons():
    found = ax.compare(linear_capture(0), linear_capture(1))
    yield f"other weights: {found.verdict}, {found.cause}"
    yield f"the same code: {ax.compare(linear_capture(0), linear_capture(0)).verdict}"
    yield from members("Comparison", found)
    yield from members("Comparison.places", found.places[0], tuple)
    yield from columns("Comparison.table", found.table())


def plans():
    run = linear_capture(0)
    for name in ("fp8", "fp8-rowwise", "mxfp8", "mxfp4", "nvfp4"):
        yield f"what_if({name}).formats is {run.what_if(name).formats}"
    results = {"what_if": run.what_if({"*": "fp8"}, metric="kl"), "plan": run.plan(["nvfp4", "fp8"], tolerance=0.5)}
    for name, plan in results.items():
        yield from members(f"{name}()", plan)
        yield from columns(f"{name}().table", plan.table())


def widget():
    explorer = ax.load(FILE).explore()
    yield from (f"Explorer.{name}" for name in ("capture", "result") if hasattr(explorer, name))
    own = explorer.traits(sync=True)
    yield from (
        f"trait {name}={getattr(explorer, name)!r}"
        for name in own
        if not (name.startswith("_") or hasattr(AnyWidget, name))
    )
    yield from (f"view {name}" for name in own["view"].values)
    explorer.close()


def commands():
    yield from flags("%ampgraph", magic._PARSER)
    yield from (f"%%ampgraph {flag}" for flag in magic._FOR_CELLS)
    yield from flags("ampexplore", cli._parser())
    with tempfile.TemporaryDirectory() as folder:
        script, saved = Path(folder, "train.py"), Path(folder, "run.ampx")
        script.write_text(SCRIPT)
        ax.capture(*overflowing(), dtype="float16").save(saved)
        linear_capture(0).save(a := f"{folder}/a.ampx", sketches=True)
        linear_capture(1).save(b := f"{folder}/b.ampx", sketches=True)
        calls = {
            "show": ["show", str(saved)],
            "compare": ["compare", a, b],
            "run": ["run", str(script), "--html", f"{folder}/report.html"],
            "run --repair": ["run", str(script), "--repair", "--html", f"{folder}/report.html"],
            "run --plan": [
                "run",
                str(script),
                "--plan",
                "fp8",
                "--tolerance",
                "0.5",
                "--html",
                f"{folder}/report.html",
            ],
        }
        for name, words in calls.items():
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                status = cli.main([*words, "--json"])
            yield f"{name} exits with {status}"
            yield from keys(f"{name} --json", json.loads(printed.getvalue()))


PARTS = (names, results, comparisons, plans, widget, commands)


@pytest.mark.parametrize("part", PARTS)
def test_nothing_public_is_removed_or_changed(part):
    assert sorted(set(json.loads(PINNED.read_text())[part.__name__]) - set(part()) - REMOVED) == []


if __name__ == "__main__":
    print(json.dumps({part.__name__: list(dict.fromkeys(part())) for part in PARTS}, indent=1))
