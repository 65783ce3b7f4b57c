"""A decomposition as text for a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby, islice

from ..analysis.words import count
from ..model.decomposition import LEVEL_TITLES, Branch, Expansion, Step, Tree, Why, short_name
from ..model.dtypes import short
from .decomposition import Placed, essential, headline, is_autocasts, is_quiet, main_dtype, route_groups, source_dtype
from .display import wrapped

_MOST_CALLS = 12
_MOST_OPS = 24
_MOST_STEPS = 40


def text(calls: list[Placed], settings: str, notes: list[str]) -> str:
    distinct = list({call.tree: call for call in reversed(calls)}.values())[::-1]
    blocks = ["\n".join(_tree(call)) for call in distinct[:_MOST_CALLS]]
    if len(distinct) > _MOST_CALLS:
        blocks.append(f"… and {count(len(distinct) - _MOST_CALLS, 'more call')}: see table().")
    ending = f"{settings}. Core ATen, inductor and prims are reference decompositions: real kernels may differ."
    return "\n\n".join([*blocks, "\n".join(wrapped(note) for note in (*notes, ending))])


def _tree(call: Placed) -> Iterator[str]:
    tree = call.tree
    yield headline(tree) + (f" (in {call.module})" if call.module else "")
    yield wrapped(_cited(tree.why), "  ")
    casts = [f"{branch.operand} {_change(branch.step)}".strip() for branch in tree.branches if is_autocasts(branch)]
    if tree.autocast:
        yield wrapped(tree.autocast + (f" Casts: {', '.join(casts)}." if casts else ""), "  ")
    for backward, title in ((False, "forward"), (True, "backward")):
        branches = [b for b in tree.branches if b.backward == backward and not is_autocasts(b)]
        shown = [branch for branch in branches if not is_quiet(branch.step)] or branches
        runs = [(branch, len(list(same))) for branch, same in groupby(shown)]
        if shown:
            yield title + (" (views folded)" if len(shown) < len(branches) else "")
        for branch, times in runs[:_MOST_OPS]:
            yield from _branch(branch, times, tree.why)
        if len(runs) > _MOST_OPS:
            yield f"  … and {count(len(runs) - _MOST_OPS, 'more op')}"
    yield from _routes(tree)
    yield from _registrations(tree)
    yield from (wrapped(note) for note in tree.notes)


def _branch(branch: Branch, times: int, said: Why) -> Iterator[str]:
    step = branch.step
    name = step.op.removesuffix(".default")
    takes, returns = (", ".join(map(short, side)) for side in (step.in_dtypes, step.out_dtypes))
    remarks = (f"  [{step.mark}]" if step.mark else "") + (f"  ×{times}" if times > 1 else "")
    yield f"  {name}({takes}) → {returns or 'nothing'}{remarks}"
    if step.kind == "cast":
        return
    if step.why != said:
        yield wrapped(_cited(step.why).replace(f"{name} stays", "It stays"), "    ")
    before = ""
    for expansion in branch.expansions:
        is_last = expansion is branch.expansions[-1]
        words = _expansion(expansion, step).removeprefix(f"{name} ")
        label = f"    {'└' if is_last else '├'} {LEVEL_TITLES[expansion.level]:<10} "
        yield wrapped("the same" if words == before else words, label, ("" if is_last else "    │").ljust(len(label)))
        before = words


def _expansion(expansion: Expansion, ran: Step) -> str:
    if expansion.outcome != "split":
        return _cited(expansion.why)
    steps = [step for step in expansion.steps if not is_quiet(step)] or expansion.steps
    differs = f"; returns {', '.join(map(short, expansion.returns))}" if expansion.returns != ran.out_dtypes else ""
    return _cited(expansion.why._replace(text=(_chain(steps) or "no op") + differs))


def _chain(steps: Sequence[Step]) -> str:
    """A dtype is named where it differs from that of the step before."""
    words = []
    current = ""
    for step in steps[:_MOST_STEPS]:
        dtype = main_dtype(step)
        if step.kind == "cast" and source_dtype(step) != dtype:
            words.append(f"[{' '.join(filter(None, (_change(step), step.mark)))}]")
        else:
            named = f":{short(dtype)}" if dtype and dtype != current else ""
            words.append(short_name(step.op) + named + (f" [{step.mark}]" if step.mark else ""))
        current = dtype
    runs = [(word, len(list(same))) for word, same in groupby(words)]
    more = [f"… {len(steps) - _MOST_STEPS} more"] if len(steps) > _MOST_STEPS else []
    return " › ".join([word if times == 1 else f"{word} ×{times}" for word, times in runs] + more)


def _routes(tree: Tree) -> Iterator[str]:
    if tree.routes:
        yield "what a backend gets"
    for label, route in route_groups(tree):
        ops = f"not traced: {route.error}" if route.error else _chain(essential(route)) or "no op"
        yield wrapped(f"{label}: {ops}", "  ", "    ")
    for why in tree.differences:
        yield wrapped(_cited(why), "  - ", "    ")


def _registrations(tree: Tree) -> Iterator[str]:
    if tree.registrations:
        has_stars = any(entry.tracing_only for entry in tree.registrations)
        yield "dispatcher registrations (* only while tracing)" if has_stars else "dispatcher registrations"
    for op, entries in islice(groupby(tree.registrations, lambda entry: entry.op), _MOST_OPS):
        keys = ", ".join(f"{entry.key}*" if entry.tracing_only else entry.key for entry in entries)
        yield wrapped(f"{op.removesuffix('.default')}: {keys}", "  ", "    ")


def _change(step: Step) -> str:
    return f"{short(source_dtype(step))}→{short(main_dtype(step))}"


def _cited(why: Why) -> str:
    return f"{why.text} ({why.source})" if why.source else why.text
