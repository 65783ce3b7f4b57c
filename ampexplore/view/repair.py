"""A repair in words: the same sentences as text and as HTML."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator
from html import escape

from ..analysis import checks, verdict
from ..analysis.accuracy import ONLY_NOISE, about_leak, about_left_narrow, describe, line_of
from ..analysis.batches import batch_name
from ..analysis.checks import compiler
from ..analysis.words import count, listing
from ..model.finding import Finding, Trial
from ..model.recording import Recording
from ..model.repair import Alternative, Errors, Result, SavedRepair
from .wording import NO_MATH, with_code, wrapped

Row = tuple[str, str, str, str]

_MOST_ROWS = 30
_MOST_ALARMS = 3
_CELL = "text-align:left;padding:2px 16px 2px 0"


def headline(result: Result) -> str:
    before, after = _state(result.before), _state(result.after)
    if result.ending == "healthy":
        return f"Nothing to repair: {before}."
    fault = " ".join(f"{result.fault}".split())[:300].rstrip(".")
    if result.ending == "float32 is bad":
        return f"Not repaired: precision is not the cause, since the float32 run {fault}."
    if result.ending == "no reference":
        return f"Not repaired, and precision is not ruled out: there is no reference, since the float32 run {fault}."
    if result.ending == "repaired":
        return f"Keep {count(len(result.sites), 'call site')} in float32. Before: {before}. After: {after}."
    best = f" The nearest: {_state(result.best)}." if result.best else ""
    if result.shortage:
        return f"Not repaired: some trials did not fit in memory, since {result.shortage}. As it is: {before}."
    if result.ending == "out of runs":
        return f"Not repaired within {result.runs} runs; raise max_runs. As it is: {before}.{best}"
    return f"Not repaired: no choice of call sites meets the tolerance. As it is: {before}.{best} Try diagnose()."


def notes(result: Result, recording: Recording) -> Iterator[str]:
    if result.left_narrow:
        yield about_left_narrow(result.left_narrow)
    if result.ending in ("float32 is bad", "no reference"):
        return
    if result.ending == "healthy":
        yield from _beside_alarms(result, recording)
    yield from (_about_alternative(other, result.before) for other in result.alternatives if other.ok)
    yield f"{_about_bounds(result, recording)} The code ran {'once' if result.runs == 1 else f'{result.runs} times'}."
    yield from _about_other_inputs(result, recording)
    left = Trial(deviations=list(filter(result.bounds.apply_to, result.after.off))).worst
    if left and result.ending in ("healthy", "repaired"):
        yield (
            f"Still, {verdict.described(left)}. No few call sites remove that, and it is tolerable. Pass "
            "tolerance= or grad_tolerance= to search further."
        )
    if result.leak:
        yield about_leak(result.leak)
    if result.has_only_noise:
        yield f"{'On at least one batch, the' if result.batches > 1 else 'The'} {ONLY_NOISE}"
    if result.compared_nothing:
        yield "The code returns no tensor and makes no gradient, so only whether it raises was checked."
    if result.sites:
        yield _about_need(result)
        if result.followers:
            hint = "" if recording.settings.autocast else " Under autocast, fewer would."
            yield f"{result.followers} of them would raise on the float32 results of the others.{hint}"
        if result.code_errors is None:
            yield "The runs were used up before `code` was tried, so it is unconfirmed."
        elif not result.code_errors.meets(result.bounds):
            yield (
                f"`code` does not reach these calls as `apply()` does: with it, {_state(result.code_errors)}. "
                "Edit those lines: call .float() on their operands, in a region with autocast off."
            )
        if result.uncounted:
            names = listing([f"`{name}`" for name in result.uncounted])
            yield (
                f"A loop decides the count of calls of {names}. So `code` keeps all of them in float32, within the "
                "function that it wraps and all that this calls."
            )
        if result.used_host:
            yield "The device is nearly full, and the trials kept tensors on the host. Float32 sites need more memory."
        if result.folder:
            yield f"Apply `patch` in {result.folder}."
    yield from (_about_alternative(other, result.before) for other in result.alternatives if not other.ok)


def _about_alternative(alternative: Alternative, before: Errors) -> str:
    """One that misses the tolerance may still remove the fault that was found, and leave an error of its own."""
    change, after = alternative.change, Errors(alternative.rel_error, alternative.grad_error)
    if alternative.ok:
        return f"{change} is a simpler cure, with no site in float32: {_state(after)}."
    old, new = (max(errors.rel_error, errors.grad_error or 0.0) for errors in (before, after))
    if new < math.inf and (before.raised or old == math.inf):
        fault = f"the {before.raised}" if before.raised else "the inf or NaN"
        return f"{change} alone removes {fault}, but its own rounding misses the tolerance: {_state(after)}."
    if new < old:
        return f"{change} alone lessens the error, but misses the tolerance: {_state(after)}."
    return f"{change} alone is no cure: {_state(after)}."


def _about_bounds(result: Result, recording: Recording) -> str:
    def bound(tolerance: float | None) -> str:
        return "within what rounding explains" if tolerance is None else f"within {tolerance:.2g}"

    said = f"Errors are relative L2 distances from a float32 run. Each output must be {bound(result.bounds.tolerance)}"
    if result.before.grad_error is None:
        return f"{said}."
    made_up = ", whose loss is made up," if recording.made_up_loss else ""
    return f"{said}, and the gradients{made_up} {bound(result.bounds.grad_tolerance)}."


def _about_need(result: Result) -> str:
    if result.minimal:
        return "None of the sites can be left out."
    if result.presumed:
        return (
            "Each site leaves its range. Where one line does so in many layers, only the first and the last were "
            f"shown to be needed; pass max_runs= to try leaving out the other {result.presumed} too."
        )
    return "The runs were used up before each site was shown to be needed; raise max_runs."


def _about_other_inputs(result: Result, recording: Recording) -> Iterator[str]:
    if result.batches > 1:
        worst = batch_name(result.before.batch)
        yield f"Each error is the worst of {result.batches} batches. As the code stands, {worst} does worst."
    if result.margin > 1:
        larger = f"on values {result.margin:g} times as large"
        if result.ending in ("healthy", "repaired"):
            yield f"No call of forward that ran would overflow {larger}. Gradients were given no margin."
        elif tight := (result.best or result.before).tight:
            yield f"{describe(tight, recording)} would overflow {larger}, and cannot be kept in float32."


def _beside_alarms(result: Result, recording: Recording) -> Iterator[str]:
    """Why a step can need no repair, and have a warning or an error all the same."""
    alarms = [finding for finding in checks.findings(recording) if finding.severity != "note"]
    for finding in alarms[:_MOST_ALARMS]:
        place = "".join(f" at {recording.place(site)}" for site in finding.sites[:1])
        reason = _why_not_repaired(finding, result, recording)
        yield f"The {finding.severity} `{finding.check}`{place} still stands: {reason}. See the fix in `findings`."
    if alarms[_MOST_ALARMS:]:
        yield f"So do {len(alarms) - _MOST_ALARMS} more of the findings."
    if not alarms and recording.diagnosis is None:
        compared = "outputs" if result.has_only_noise else "outputs and gradients"
        yield f"Only this step's {compared} were compared. diagnose() also checks what they do not show."


def _why_not_repaired(finding: Finding, result: Result, recording: Recording) -> str:
    if finding.check in compiler.CHECKS:
        return "it is about the compiled code, and repair() runs the code uncompiled"
    if finding.phase == "optimizer":
        return "it is about the optimizer's step, and repair() compares only outputs and gradients"
    return (
        "what it describes leaves this step's outputs and gradients within the tolerance, but may harm other inputs, "
        "later steps or state that the code does not return"
    )


def _state(errors: Errors) -> str:
    if errors.raised:
        return f"it raises {errors.raised}"
    parts = (("outputs", errors.rel_error), ("gradients", errors.grad_error))
    return ", ".join(
        f"{name} inf or NaN" if error == math.inf else f"{name} off by {error:.2g}"
        for name, error in parts
        if error is not None
    ) + (", and short of the margin" if errors.tight else "")


def rows(repair: SavedRepair, recording: Recording) -> list[Row]:
    """Each site's module, call, place and line of code."""
    found = [(s.module, s.call, recording.place(line_of(s)), recording.code(line_of(s))) for s in repair.sites]
    more = len(found) - _MOST_ROWS
    return [*found[:_MOST_ROWS], (f"and {more} more", "", "", "")] if more > 0 else found


def text(repair: SavedRepair, recording: Recording, is_for_script: bool = False) -> str:
    (title, *remarks), sites = repair.notes or [""], rows(repair, recording)
    widths = [max(len(row[column]) for row in sites) for column in range(4)] if sites else []
    table = ["  " + "  ".join(c.ljust(w) for c, w in zip(row, widths, strict=True) if w).rstrip() for row in sites]
    if sites and is_for_script and _has_patched_finding(recording):
        return "\n".join([wrapped(title), *table, *map(wrapped, remarks), "The fix to apply is the finding's patch."])
    if sites and is_for_script:
        how = "Apply this patch, which has been run:" if repair.patch else "Paste this after the model has been made:"
        fix = [how, repair.patch or repair.code] if repair.patch or ast.parse(repair.code).body else []
        return "\n".join([wrapped(title), *table, *map(wrapped, remarks), *fix])
    if sites:
        source = "`code`" if repair.shown_code == repair.code else "`code_for(name)` with your model's name"
        remarks = [*remarks, f"Run it repaired under `apply()`, or paste {source}."]
    patch = ["Or apply `patch`, which has been run too:", repair.patch.rstrip("\n")] if repair.patch else []
    return "\n".join([wrapped(title), *table, *map(wrapped, remarks), *patch])


def _has_patched_finding(recording: Recording) -> bool:
    """That patch has a margin, and two for one fault would leave the user to choose."""
    return any(finding.patch for finding in checks.findings(recording)[:1])


def html(repair: SavedRepair, recording: Recording) -> str:
    """No script and no colour of its own, so it suits any theme and survives in an untrusted notebook."""
    (title, *remarks), sites = repair.notes or [""], rows(repair, recording)
    parts = [f"<p><b>{escape(title)}</b></p>"]
    if sites:
        head = "".join(f'<th style="{_CELL}">{name}</th>' for name in ("module", "call", "where", "line"))
        cells = ("".join(f'<td style="{_CELL}"><code>{escape(cell)}</code></td>' for cell in row) for row in sites)
        parts.append(f"<table><tr>{head}</tr>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>")
    parts += [f"<p>{with_code(remark)}</p>" for remark in remarks]
    if sites:
        if repair.patch:
            parts.append(f"<p>A patch of your source:</p><pre>{escape(repair.patch)}</pre>")
        parts.append(f"<p>Code to paste, which needs only torch:</p><pre>{escape(repair.shown_code)}</pre>")
    return f'<div class="{NO_MATH}">{"".join(parts)}</div>'
