"""Edits that put the calls of a GradScaler in order."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ..analysis.checks.facts import Facts
from ..model.graph import Node, position
from .editor import CannotEdit, Editor, called, is_reference, parts
from .source import Proposal


def unscale_first(editor: Editor, facts: Facts, line: int, clip: Node) -> Iterator[Proposal]:
    later = (e for e in facts.evidence.events if e.kind in ("unscale_", "step") and e.position > position(clip))
    if (event := next(later, None)) is None or event.site is None or event.site.file != editor.source.file:
        return
    step, clipping = editor.statement(event.site.line), editor.statement(line)
    scaler, call = _method(editor, step, event.kind)
    beside = [s for s in (clipping, *editor.source.around(clipping, ast.stmt)) if s in editor.block(step)]
    if any(other is not call for other in _unscalings(editor, editor.scope(step))):
        return  # A second `unscale_` raises, and the steps on which that one runs are not known.
    if beside and call.args and is_reference(call.args[0]):
        edits = [editor.line_before(beside[0], f"{scaler}.unscale_({editor.code(call.args[0])})")]
        if event.kind == "unscale_":
            edits.append(editor.removed(step))
        yield Proposal("Unscale the gradients before clipping them.", edits, reorders=True)


def _unscalings(editor: Editor, scope: ast.AST) -> Iterator[ast.Call]:
    """The calls of `unscale_` in some code, and in the functions of its file that it names."""
    functions = [node for node in ast.walk(editor.source.tree) if isinstance(node, ast.FunctionDef)]
    reached = [scope]
    for code in reached:
        calls = [node for node in ast.walk(code) if isinstance(node, ast.Call) and editor.scope(node) is code]
        yield from (call for call in calls if called(call) == "unscale_")
        names = set(map(called, calls)) - {"step"}
        reached += [function for function in functions if function.name in names and function not in reached]


def step_by_scaler(editor: Editor, facts: Facts, line: int) -> Iterator[Proposal]:
    statement = editor.statement(line)
    optimizer, call = _method(editor, statement, "step")
    if call.args or call.keywords:
        return
    scaler = _scaler(editor, facts, statement)
    edits = [editor.replaced(call, f"{scaler}.step({optimizer})")]
    if not any(event.kind == "update" for event in facts.evidence.events):
        edits.append(editor.line_after(statement, f"{scaler}.update()"))
    yield Proposal("Let the scaler take the step.", edits, reorders=True)


def missing_call(editor: Editor, facts: Facts, line: int) -> Iterator[Proposal]:
    statement = editor.statement(line)
    kinds = {e.kind for e in facts.evidence.events if e.site == (editor.source.file, line)}
    if facts.failure and "step" in kinds and not any(event.kind == "update" for event in facts.evidence.events):
        edit = editor.line_after(statement, f"{_method(editor, statement, 'step')[0]}.update()")
        if sum(called(node) == "step" for node in ast.walk(editor.scope(statement))) == 1:
            yield Proposal("Update the scaler after each step.", [edit], reorders=True)
    elif kinds == {"backward"}:
        for call in parts(statement):
            if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and called(call) == "backward":
                scaled = f"{_scaler(editor, facts, statement)}.scale({editor.code(call.func.value)}).backward"
                yield Proposal("Scale this loss too.", [editor.replaced(call.func, scaled)], reorders=True)


def anomalies_allowed(editor: Editor) -> Iterator[Proposal]:
    """Anomaly mode goes on giving the forward line of any error in backward."""
    calls = (node for node in ast.walk(editor.source.tree) if isinstance(node, ast.Call) and editor.ran(node))
    switches = [call for call in calls if called(call) in ("detect_anomaly", "set_detect_anomaly")]
    edits = [editor.with_keyword(call, "check_nan", "False") for call in switches]
    yield Proposal("Let the scaler deal with inf and NaN in the gradients.", edits, converts_only=True)


def _scaler(editor: Editor, facts: Facts, near: ast.stmt) -> str:
    """What the code around a statement calls its scaler."""
    for event in facts.evidence.events:
        if event.kind in ("scale", "step") and event.site and event.site.file == editor.source.file:
            statement = editor.statement(event.site.line)
            if editor.scope(statement) is editor.scope(near):
                return _method(editor, statement, event.kind)[0]
    raise CannotEdit


def _method(editor: Editor, statement: ast.stmt, name: str) -> tuple[str, ast.Call]:
    """The object whose method a statement has called, and that call."""
    calls = [call for call in parts(statement) if isinstance(call, ast.Call) and called(call) == name]
    for call in calls:
        if (len(calls) == 1 or editor.ran(call.func)) and is_reference(call.func):  # A replay cannot watch an update.
            return editor.code(call.func).removesuffix(f".{name}"), call
    raise CannotEdit
