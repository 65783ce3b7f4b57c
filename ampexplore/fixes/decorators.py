"""Edits that give a custom Function the right `custom_fwd` and `custom_bwd`."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from ..model.evidence import FunctionCall, Method
from .editor import CannotEdit, Editor
from .source import Edit, Proposal


def proposals(editor: Editor, call: FunctionCall, device: str, in_float32: bool) -> Iterator[Proposal]:
    if not (call.has_ctx and call.backward):
        return
    given = call.forward.decorator
    cast_inputs = "float32" if in_float32 else given.cast_inputs if given else None
    edits = [
        *_decorated(editor, call.forward, "custom_fwd", device, cast_inputs),
        *_decorated(editor, call.backward, "custom_bwd", device, None),
    ]
    advice = "Let backward run in forward's autocast state."
    if in_float32:
        advice = f"Have {call.name} run in float32."
    elif given and given.device != device:
        advice = f"Give the decorators of {call.name} the device that autocast is on for."
    yield Proposal(advice, edits, converts_only=True)


def _decorated(editor: Editor, method: Method, name: str, device: str, cast_inputs: str | None) -> list[Edit]:
    old = method.decorator
    if old and (old.name, old.device, old.cast_inputs) == (name, device, cast_inputs):
        return []
    definitions = (node for node in ast.walk(editor.source.tree) if isinstance(node, ast.FunctionDef))
    definition = next((node for node in definitions if (editor.source.file, node.lineno) == method.site), None)
    if definition is None:
        raise CannotEdit
    cast = f", cast_inputs={editor.spelled(f'torch.{cast_inputs}')}" if cast_inputs else ""
    text = f"{editor.spelled(f'torch.amp.{name}')}(device_type={editor.quoted(device)}{cast})"
    written = [node for node in definition.decorator_list if re.search("custom_[fb]wd", editor.code(node))]
    if old and not written:
        raise CannotEdit
    return [editor.replaced(written[0], text) if written else editor.line_before(definition, f"@{text}")]
