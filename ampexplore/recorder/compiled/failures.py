"""Reads dynamo's and AOTAutograd's exceptions: what went wrong, and on which of the user's lines."""

from __future__ import annotations

import re

from ...model.graph import Failure, Phase, Site
from ...runtime.internals import frames


def traced_site(error: BaseException) -> Site | None:
    stack = getattr(error, "real_stack", None) or ()
    return frames.pick_sites((frame.filename, frame.lineno) for frame in reversed(stack))[0]


def break_reason(message: str) -> str:
    """Dynamo's heading and explanation, without its hints and links."""
    heading, _, rest = message.strip().partition("\n")
    explanation = re.search(r"Explanation: (.*)", rest)
    return f"{heading.rstrip('.')}: {explanation.group(1).strip()}" if explanation else heading


def failure_of(error: Exception, phase: Phase) -> Failure:
    inner = getattr(error, "inner_exception", error)  # Dynamo wraps what a backend raises.
    if refusal := frames.lacking_in_torch("This stage", inner):
        return Failure(type(refusal).__name__, str(refusal), phase)
    message = re.split(r"\n\s*(?:from user code:|While executing|Hint:)", str(error))[0]
    if found := re.search(r"Dynamo failed to run FX node with fake tensors: .*?: got (.*)", message, re.DOTALL):
        message = f"Dynamo could not trace a call: {found.group(1)}"
    traced = re.findall(r'File "(.*)", line (\d+)', str(error).partition("Original traceback:")[2])
    site = traced_site(error) or frames.pick_sites((file, int(line)) for file, line in reversed(traced))[0]
    return Failure(type(error).__name__, message.strip(), phase, site or frames.raised_at(error))
