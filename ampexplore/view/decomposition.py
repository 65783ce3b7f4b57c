"""What the decomposition view is sent. `static/decomposition.js` draws it."""

from __future__ import annotations

import re
import uuid
from itertools import groupby
from typing import Any, NamedTuple

from ..model import dtypes
from ..model.decomposition import HIDDEN_UPCAST, Branch, Expansion, Route, Step, Tree, Why, short_name
from ..model.recording import Recording
from . import assets
from .markup import Html, filled, script_data

TRACER_TITLES = {"eager": "eager", "aot": "AOTAutograd"}
_BOOKKEEPING = frozenset("detach detach_ alias lift_fresh lift_fresh_copy empty".split())

_STANDALONE = """<div class="ampexplore-decomposition" data-key="{key}"><pre>{fallback}</pre></div>
<script>(() => {{
{script}
for (const host of document.querySelectorAll('[data-key="{key}"]')) dcMount(host, {state});
}})();</script>"""


class Placed(NamedTuple):
    """A tree, with the module and the line of code of one call that it stands for."""

    tree: Tree
    module: str = ""
    code: str = ""


def payload(recording: Recording) -> dict[str, Any]:
    found = recording.decompositions
    return {"trees": [_TreeWriter().tree(tree) for tree in found.trees], "treeOf": dict(found.tree_of)}


def standalone(calls: list[Placed], settings: str, notes: list[str], fallback: str) -> str:
    """A notebook output that needs no kernel. Where scripts may not run, it shows `fallback`."""
    dom, drawing, *styles = map(assets.read, ("dom.js", "decomposition.js", "viewer.css", "decomposition.css"))
    state = {
        "calls": [call._asdict() | {"tree": _TreeWriter().tree(call.tree)} for call in calls],
        "settings": settings,
        "notes": notes,
        "style": "\n".join(styles),
    }
    script = re.sub(r"^import .*?;\n|^export ", "", f"{dom}\n{drawing}", flags=re.MULTILINE | re.DOTALL)
    return filled(_STANDALONE, key=uuid.uuid4().hex, fallback=fallback, script=Html(script), state=script_data(state))


def is_autocasts(branch: Branch) -> bool:
    """Whether an op is a cast that autocast or custom_fwd made for the call."""
    return not branch.backward and branch.step.kind == "cast" and branch.step.mark in ("autocast", "custom_fwd")


def headline(tree: Tree) -> str:
    takes = _formats(tree.in_dtypes)
    returns = _formats(tree.out_dtypes)
    if takes and takes == returns:
        text = f"{tree.call} takes and returns {takes}"
    else:
        sides = [f"{verb} {formats}" for verb, formats in (("takes", takes), ("returns", returns)) if formats]
        text = f"{tree.call} {' and '.join(sides)}".strip()
    ran, references = _hidden(tree)
    if wide := ran or references:
        where = "inside" if ran else "in its reference decomposition"
        return f"{text}, with {'a' if wide.startswith('b') else 'an'} {wide} step hidden {where}"
    return text


def summary(tree: Tree) -> str:
    ran, references = _hidden(tree)
    hidden = ""
    if ran:
        hidden = f"It widens to {ran} as a part of its own work."
    elif references:
        hidden = f"Its reference decomposition widens to {references}, computes, and rounds the result."
    return " ".join(filter(None, (tree.autocast, hidden)))


def route_groups(tree: Tree) -> list[tuple[str, Route]]:
    """Routes with the same ops and dtypes as one, under a label such as "eager: train, no_grad"."""
    groups: dict[Any, list[Route]] = {}
    for route in tree.routes:
        groups.setdefault((route.error, tuple((s.op, s.out_dtypes) for s in essential(route))), []).append(route)
    labelled = []
    for routes in groups.values():
        modes = {tracer: [r.mode for r in same] for tracer, same in groupby(routes, lambda route: route.tracer)}
        texts = {TRACER_TITLES[t]: "every mode" if len(m) == 3 else ", ".join(m) for t, m in modes.items()}
        if len(set(texts.values())) == 1:
            texts = {" and ".join(texts): next(iter(texts.values()))}
        labelled.append(("; ".join(f"{tracer}, {text}" for tracer, text in texts.items()), routes[0]))
    return labelled


def essential(route: Route) -> list[Step]:
    return [step for step in route.steps if short_name(step.op) not in _BOOKKEEPING]


def is_quiet(step: Step) -> bool:
    """Views and allocations compute nothing, and are folded away."""
    return step.kind == "view" or short_name(step.op) in _BOOKKEEPING


def main_dtype(step: Step) -> str:
    return step.out_dtypes[0] if step.out_dtypes else ""


def source_dtype(step: Step) -> str:
    """The dtype that a step which changes precision starts from."""
    if step.kind == "cast":
        return step.in_dtypes[-1]
    others = [dtype for dtype in step.in_dtypes if dtypes.is_float(dtype) and dtype != main_dtype(step)]
    return next(iter(others or step.in_dtypes), "")


def _formats(names: tuple[str, ...]) -> str:
    shown = [name for name in names if dtypes.is_float(name)] or names
    return ", ".join(dict.fromkeys(map(dtypes.short, shown)))


def _hidden(tree: Tree) -> tuple[str, str]:
    """The format of forward's hidden upcasts, among the ops that ran and in their references."""
    forward = [branch for branch in tree.branches if not branch.backward]
    ran = [branch.step for branch in forward]
    references = [step for branch in forward for expansion in branch.expansions for step in expansion.steps]

    def first(steps: list[Step]) -> str:
        return next((dtypes.short(main_dtype(step)) for step in steps if step.mark == HIDDEN_UPCAST), "")

    return first(ran), first(references)


class _TreeWriter:
    """Steps refer to their reasons by index, since many share one."""

    def __init__(self) -> None:
        self._whys: dict[Why, int] = {}
        self._dtypes: set[str] = set()

    def tree(self, tree: Tree) -> dict[str, Any]:
        registered = groupby(tree.registrations, lambda entry: entry.op)
        data = {
            "call": tree.call,
            "headline": headline(tree),
            "summary": summary(tree),
            "why": self._why(tree.why),
            "casts": [self._branch(branch) for branch in tree.branches if is_autocasts(branch)],
            "forward": [self._branch(b) for b in tree.branches if not b.backward and not is_autocasts(b)],
            "backward": [self._branch(branch) for branch in tree.branches if branch.backward],
            "routes": [
                {"label": label, "error": route.error, "steps": [self._step(step) for step in essential(route)]}
                for label, route in route_groups(tree)
            ],
            "differences": [self._why(why) for why in tree.differences],
            "registrations": {op: [[e.key, e.source, e.tracing_only] for e in entries] for op, entries in registered},
            "notes": list(tree.notes),
        }
        return data | {
            "whys": [list(why) for why in self._whys],
            "dtypes": {name: [dtypes.short(name), dtypes.family(name)] for name in sorted(self._dtypes - {""})},
        }

    def _branch(self, branch: Branch) -> dict[str, Any]:
        levels = [] if is_autocasts(branch) else [self._expansion(item) for item in branch.expansions]
        return self._step(branch.step) | {"via": list(branch.step.via), "operand": branch.operand, "levels": levels}

    def _expansion(self, expansion: Expansion) -> dict[str, Any]:
        steps = [self._step(step) for step in expansion.steps]
        return {"outcome": expansion.outcome, "why": self._why(expansion.why), "steps": steps}

    def _step(self, step: Step) -> dict[str, Any]:
        before = source_dtype(step) if step.mark or step.kind == "cast" else ""
        self._dtypes.update((before, main_dtype(step)))
        fields = {"op": step.op, "dtype": main_dtype(step), "from": before, "mark": step.mark}
        kind = "view" if is_quiet(step) else step.kind
        data: dict[str, Any] = {name: item for name, item in fields.items() if item}
        return data | {"name": short_name(step.op), "kind": kind, "why": self._why(step.why)}

    def _why(self, why: Why) -> int:
        return self._whys.setdefault(why, len(self._whys))
