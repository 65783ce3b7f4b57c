"""Finds the functions in the user's source that make up the op's forward and its backward."""

from __future__ import annotations

import functools
import inspect
from typing import Any, NamedTuple

from torch import nn

from ..model.evidence import FunctionCall
from ..model.graph import Phase, Site
from ..model.recording import Recording
from ..runtime.internals import frames
from ..runtime.internals.custom_ops import backward_of, declared_function, definition_of
from ..runtime.internals.ops import Op


class Definitions(NamedTuple):
    """Each site is a `def` line. `forwards` and `backwards` are those of custom Functions and custom ops."""

    outermost: Site | None
    forwards: list[Site]
    backwards: list[Site]
    functions: list[FunctionCall]

    def of(self, phase: Phase) -> Site | None:
        """The one function that computes this phase, or else the op as a whole."""
        inner = self.backwards if phase == "backward" else self.forwards
        return inner[0] if len(inner) == 1 else self.outermost

    def other_device(self, rules: str) -> str | None:
        """The device that a Function's `custom_fwd` is for, if that is not the one whose rules apply."""
        decorators = (call.forward.decorator for call in self.functions)
        return next((one.device for one in decorators if one and one.device != rules), None)


def definitions_in(fn: Any, recording: Recording, custom_ops: list[Op]) -> Definitions:
    functions = list({call.forward.site: call for call in recording.evidence.functions}.values())
    functions = [call for call in functions if frames.owner(call.forward.site.file) in ("user", "library")]
    forwards = [call.forward.site for call in functions]
    backwards = [call.backward.site for call in functions if call.backward]
    for op in custom_ops:
        if definition := definition_of(op.overload.name()):
            forwards += filter(None, [site_of(definition)])
            backwards += filter(None, [site_of(backward_of(definition))])
    return Definitions(site_of(fn), list(dict.fromkeys(forwards)), list(dict.fromkeys(backwards)), functions)


def site_of(fn: Any) -> Site | None:
    """The `def` line of a callable, below any decorators."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    fn = inspect.unwrap(fn.forward if isinstance(fn, nn.Module) else declared_function(fn)) if fn else None
    code = getattr(fn, "__code__", None)
    if code is None or frames.owner(code.co_filename) not in ("user", "library"):
        return None
    try:
        lines, first = inspect.getsourcelines(code)
    except OSError:
        return Site(code.co_filename, code.co_firstlineno)
    offset = next((number for number, line in enumerate(lines) if line.lstrip().startswith("def ")), 0)
    return Site(code.co_filename, first + offset)
