"""The sentences of a repair: its verdict, and all that must be said about it."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ..analysis import checks, verdict
from ..analysis.accuracy import ONLY_NOISE, about_leak, about_left_narrow, describe
from ..analysis.batches import batch_name
from ..analysis.checks import compiler
from ..analysis.words import count, listing
from ..model.finding import Finding, Trial
from ..model.recording import Recording
from ..model.repair import Alternative, Errors, Result

_MOST_ALARMS = 3


def headline(result: Result) -> str:
    before = _state(result.before)
    if result.compared_nothing and result.ending == "healthy":
        return "Nothing was compared: the code runs through, but has no output and no gradient."
    if result.compared_nothing and result.ending == "repaired":
        return f"Keep {count(len(result.sites), 'call site')} in float32. Before: {before}. After: it runs through."
    if result.ending == "healthy":
        return f"Nothing to repair: {before}."
    fault = " ".join(f"{result.fault}".split())[:300].rstrip(".")
    if result.ending == "float32 is bad":
        return f"Not repaired: precision is not the cause, since the float32 run {fault}."
    if result.ending == "no reference":
        return f"Not repaired, and precision is not ruled out: there is no reference, since the float32 run {fault}."
    if result.ending == "repaired":
        return (
            f"Keep {count(len(result.sites), 'call site')} in float32. Before: {before}. After: {_state(result.after)}."
        )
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
    times = "once" if result.runs == 1 else f"{result.runs} times"
    yield f"{_about_bounds(result, recording)} The code ran {times}."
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
        yield from _about_sites(result, recording)
    yield from (_about_alternative(other, result.before) for other in result.alternatives if not other.ok)


def _about_sites(result: Result, recording: Recording) -> Iterator[str]:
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


def _about_alternative(alternative: Alternative, before: Errors) -> str:
    """One that misses the tolerance may still remove the fault that was found, and leave an error of its own."""
    change = alternative.change
    after = Errors(alternative.rel_error, alternative.grad_error)
    if alternative.ok:
        return f"{change} is a simpler cure, with no site in float32: {_state(after)}."
    old = max(before.rel_error, before.grad_error or 0.0)
    new = max(after.rel_error, after.grad_error or 0.0)
    if new < math.inf and (before.raised or old == math.inf):
        fault = f"the {before.raised}" if before.raised else "the inf or NaN"
        return f"{change} alone removes {fault}, but its own rounding misses the tolerance: {_state(after)}."
    if new < old:
        return f"{change} alone lessens the error, but misses the tolerance: {_state(after)}."
    return f"{change} alone is no cure: {_state(after)}."


def _about_bounds(result: Result, recording: Recording) -> str:
    def bound(tolerance: float | None) -> str:
        return "within what rounding explains" if tolerance is None else f"within {tolerance:.2g}"

    of_outputs = bound(result.bounds.tolerance)
    of_gradients = bound(result.bounds.grad_tolerance)
    said = f"Errors are relative L2 distances from a float32 run. Each output must be {of_outputs}"
    if result.before.grad_error is None:
        return f"{said}."
    if of_gradients == of_outputs:
        made_up = ", whose loss is made up" if recording.made_up_loss else ""
        return f"{said}, and so must the gradients{made_up}."
    made_up = ", whose loss is made up," if recording.made_up_loss else ""
    return f"{said}, and the gradients{made_up} {of_gradients}."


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
    parts = [_about_error("outputs", errors.rel_error)]
    if errors.grad_error is not None:
        parts.append(_about_error("gradients", errors.grad_error))
    if errors.tight:
        parts.append("and short of the margin")
    return ", ".join(parts)


def _about_error(results: str, error: float) -> str:
    return f"{results} inf or NaN" if error == math.inf else f"{results} off by {error:.2g}"
