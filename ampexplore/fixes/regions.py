"""Edits of autocast's state: a region's device, its cache, and where backward is called."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import suppress

from ..analysis.checks.facts import Facts, in_place
from ..model.graph import Node, position
from .editor import CannotEdit, Editor, called, is_reference, keyword, parts
from .source import Proposal, last_line


def device(editor: Editor, line: int, rules: str) -> Iterator[Proposal]:
    statement = editor.statement(line)
    spelled = editor.device_at(statement) or editor.quoted(rules)
    for call in _regions_in(statement):
        given = keyword(call, "device_type")
        if editor.code(call.func).endswith(("cuda.amp.autocast", "cpu.amp.autocast")) or not (given or call.args):
            if call.args[1:]:
                raise CannotEdit
            rest = [*(f"enabled={editor.code(flag)}" for flag in call.args), *map(editor.code, call.keywords)]
            # `torch.cuda.amp.autocast` means float16, which is not every device's default.
            is_off = any(word.replace(" ", "") == "enabled=False" for word in rest)
            if not (is_off or keyword(call, "dtype") or "cpu" in editor.code(call.func)):
                rest.append(f"dtype={editor.spelled('torch.float16')}")
            edit = editor.replaced(call, f"{editor.spelled('torch.autocast')}({', '.join([spelled, *rest])})")
        else:
            edit = editor.replaced(given.value if given else call.args[0], spelled)
        yield Proposal("Open the region for the device that the tensors are on.", [edit], converts_only=True)


def cache_off(editors: dict[str, Editor], facts: Facts, node: Node) -> Iterator[Proposal]:
    at = position(node)
    for region in reversed(facts.evidence.regions):
        is_around = region.enabled and region.first_node <= at < (region.end_node or len(facts.nodes))
        if is_around and region.site and (editor := editors.get(region.site.file)):
            for call in _regions_in(editor.statement(region.site.line)):
                edit = editor.with_keyword(call, "cache_enabled", "False")
                yield Proposal("Turn autocast's cache off in this region.", [edit], converts_only=True)


def cache_cleared(editor: Editor, facts: Facts, line: int, nodes: list[Node]) -> Iterator[Proposal]:
    """After every write to the weights: also one that puts the old values back leaves a stale cast."""
    stale = [cast for cast in facts.evidence.stale_casts if facts.by_id[cast.node_id] in nodes]
    if not all(cast.write_id for cast in stale):  # `weight.data = ...` is no op, so its line is not known.
        assignments = (n for n in ast.walk(editor.scope(editor.statement(line))) if isinstance(n, ast.Assign))
        writes = [n for n in assignments if getattr(n.targets[0], "attr", "") == "data" and editor.ran(n.value)]
        lines = {write.lineno for write in writes}
    else:
        lines = {line}
    for node in facts.nodes:
        state, site = facts.states.get(node.id), node.call.site
        if in_place(node) and node.autocast and state and state.role == "parameter" and site:
            if site.file != editor.source.file:
                raise CannotEdit
            lines.add(site.line)
    statements = dict.fromkeys(_out_of_small_blocks(editor, editor.statement(line)) for line in sorted(lines))
    edits = [editor.line_after(s, f"{editor.spelled('torch.clear_autocast_cache')}()") for s in statements]
    yield Proposal("Clear autocast's cache after each change of the weights.", edits, converts_only=True)


def backward_outside(editor: Editor, facts: Facts, line: int) -> Iterator[Proposal]:
    statement = editor.statement(line)
    region = editor.source.parent(statement)
    with suppress(CannotEdit):
        if isinstance(region, ast.With) and len(region.items) == 1 and _regions_in(region):
            yield _moved_out(editor, facts, statement, region)
    edits = editor.without_autocast(statement, statement, facts.settings.rules)
    yield Proposal("Turn autocast off for backward.", edits, converts_only=True)


def _moved_out(editor: Editor, facts: Facts, statement: ast.stmt, region: ast.With) -> Proposal:
    call = getattr(statement, "value", None)
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and called(call) == "backward"):
        raise CannotEdit
    later = range(last_line(statement) + 1, last_line(region) + 1)
    sites = (node.call.site for node in facts.nodes if node.listed and node.call.phase == "forward")
    if any(site and site.file == editor.source.file and site.line in later for site in sites):
        raise CannotEdit
    loss = call.func.value
    loss = loss.args[0] if isinstance(loss, ast.Call) and called(loss) == "scale" and loss.args else loss
    edits = editor.reindented(statement, region.body[-1], editor.indent(region))
    if not is_reference(loss):  # Forward stays in the region.
        name = editor.fresh_name("loss", statement)
        edits = [editor.line_before(statement, f"{name} = {editor.code(loss)}"), *edits, editor.replaced(loss, name)]
    return Proposal("Call backward after the region.", edits, converts_only=True)


def compiled_backward(editor: Editor) -> Iterator[Proposal]:
    imports = [node for node in editor.source.tree.body if isinstance(node, (ast.Import, ast.ImportFrom))]
    config = "torch._functorch.config"
    for last in imports[-1:]:
        text = f"import {config}\n\n{config}.backward_pass_autocast = {editor.quoted('off')}"
        advice = "Tell the compiler that backward runs outside the autocast region."
        yield Proposal(advice, [editor.line_after(last, text)], converts_only=True)


def _out_of_small_blocks(editor: Editor, statement: ast.stmt) -> ast.stmt:
    """The loop over the weights, if that is all that it does."""
    outer = editor.source.parent(statement)
    if isinstance(outer, (ast.For, ast.With)) and outer.body == [statement] and not _regions_in(outer):
        return _out_of_small_blocks(editor, outer)
    return statement


def _regions_in(statement: ast.stmt) -> list[ast.Call]:
    return [node for node in parts(statement) if isinstance(node, ast.Call) and called(node) == "autocast"]
