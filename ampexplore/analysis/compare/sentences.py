"""The sentences of a comparison. The first gives the verdict, with the numbers and the place."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from ...model.comparison import Blame, Compared, Place
from ...model.graph import Failure
from ...model.miscompilation import Miscompilation
from ...model.sketches import GRAD
from ...model.thresholds import LOST_CHANGE, RUINED_OUTPUT
from ..words import count, listing, percent
from .blur import Blur
from .results import Matching, PairedResult

KEEPS_CASTS = (
    "Inductor skips roundings to half precision within a fused kernel; with "
    "torch._inductor.config.emulate_precision_casts = True, the results agree."
)
NO_FLOAT64 = "The code could not run in float64, which tells float32's rounding from logic."


def number(gap: float | None) -> str:
    if gap is None or not math.isfinite(gap):
        return "" if gap is None else "inf"
    return f"{gap:.2g}" if gap >= 1e-3 or not gap else f"{gap:.1e}".replace("e-0", "e-")


def described(found: Compared, place: Place) -> str:
    """As "`gelu` in blocks.2 (model.py:15)"."""
    call = f"`{place.call}`" if place.call else "a call"
    if place.call == "grad":
        call = "the setting of `.grad`"
    if place.phase == "backward" and not place.call.endswith(".backward"):
        call = f"the backward of {call}"
    where = found.where(place)
    return f"{call}{f' in {place.module}' if place.module else ''}{f' ({where})' if where else ''}"


def _places(found: Compared) -> str:
    said = list(dict.fromkeys(described(found, place) for place in found.places))
    if len(said) == 1:
        return said[0] + (f" on side {found.places[0].side}" if len(found.places) == 1 else "")
    return " and ".join(f"{text} on side {place.side}" for text, place in zip(said, found.places, strict=True))


def _named(result: PairedResult) -> str:
    return f"the {result.name}" if result.name.startswith("output") else result.name


def _apart(matching: Matching, result: PairedResult) -> str:
    if result.has_other_shape:
        one, two = _shapes(matching, result)
        return f"{_named(result)} has the shape {one} in a and {two} in b"
    if (gap := matching.gap(result)) == math.inf:
        return f"only one side has inf, NaN or a mask in {_named(result)}"
    if result.kind == "output" and not (result.is_float or matching.is_estimated(result)):
        return f"{percent(gap)} of the elements of {_named(result)} differ"
    return f"the gap in {_named(result)} is {number(gap)}"


def _shapes(matching: Matching, result: PairedResult) -> list[list[int]]:
    return [list(side.values[own[0]].shape) for side, own in matching.of(result)]


def _scope(matching: Matching) -> str:
    """What narrows a verdict of agreement, as the end of its sentence."""
    said = ""
    if any(matching.unpaired(side, matching.outputs, side.outputs) for side in matching.sides):
        said = ", among the outputs that could be paired"
    if objects := _objects_left_out(matching):
        said += f", but the tensors inside {objects} were not compared"
    if part := next((result for result in matching.outputs if result.is_part), None):
        one, two = _shapes(matching, part)
        said += f". That holds for the rows that both have: {_named(part)} has the shape {one} in a and {two} in b"
    return said


def _objects_left_out(matching: Matching) -> str:
    return listing(list(dict.fromkeys(name for side in matching.sides for name in side.runs.given.left_out)))


def _kinds(matching: Matching) -> str:
    gradients, changes = matching.gradients or matching.left_gradients, [r for r in matching.changes if not r.is_left]
    kinds = {"outputs": matching.outputs, "gradients": gradients, "changes of state": changes}
    return listing([name for name, results in kinds.items() if results])


def identical(matching: Matching) -> str:
    return f"The runs are identical: the {_kinds(matching)} are equal, bit for bit{_scope(matching)}."


def hidden_by_rounding(matching: Matching, result: PairedResult) -> str:
    return (
        f"In float32, however, the gap in {_named(result)} is {number(matching.wide_gap(result))}, which rounding "
        "hides. Capture both with autocast=False to find the place."
    )


def rounding(matching: Matching, allowed: Callable[[PairedResult], float], reference: str | None) -> str:
    worst = matching.worst_output
    shown = {"the outputs" if len(matching.outputs) == 1 else f"the worst output, {worst.name},": worst}
    shown |= {result.name: result for result in matching.all_gradients}
    gaps = [f"{number(matching.gap(result))} in {name}" for name, result in shown.items()]
    said = f"the gap is {' and '.join(gaps).rstrip(',')}{_scope(matching)}."
    largest = max(matching.outputs + matching.all_gradients + matching.changes, key=matching.gap)
    is_large = matching.gap(largest) > RUINED_OUTPUT
    if is_large:
        said = (
            f"The runs compute the same, but rounding has a large effect: {_apart(matching, largest)}. Overall, {said}"
        )
    else:
        said = f"The runs differ only by rounding: {said}"
    if all(matching.gap(result) <= allowed(result) for result in shown.values()):
        said += f" Rounding explains up to {' and '.join(number(allowed(result)) for result in shown.values())}."
    choices = [result for result in matching.outputs if not result.is_float and result is not worst]
    if flipped := max(filter(matching.gap, choices), key=matching.gap, default=None):
        extent = "Some" if matching.is_estimated(flipped) else percent(matching.gap(flipped))
        said += f" {extent} of the elements of {_named(flipped)} differ."
    if matching.changes and not (is_large and largest.kind == "change"):
        change = max(matching.changes, key=matching.gap)
        said += f" Among the changes of state, the largest gap is {number(matching.gap(change))}, in {change.name}."
    if reference is None:
        return said
    eagerly = ", run eagerly," if any(side.runs.compiled for side in matching.sides) else ""
    wide = max(map(matching.wide_gap, matching.outputs))
    return f"{said} In {reference} the outputs{eagerly} {f'are {number(wide)} apart' if wide else 'are equal'}."


def faded(found: Compared, matching: Matching, gap: float) -> str:
    lasting = max(map(matching.wide_gap, matching.outputs))
    return (
        f"The runs differ in logic, first at {_places(found)}: on equal inputs in float64 its results are "
        f"{number(gap)} apart, of which {number(lasting)} is left in the outputs.{_other_arguments(found)}"
    )


def in_logic(found: Compared, matching: Matching, result: PairedResult, name: str, reference: str | None) -> str:
    first = f", first in {name}" if name else ""
    said, before_place = {
        "inputs": (f"The runs differ in their inputs{first}", "as read by"),
        "weights": (f"The runs differ in their weights{first}", "as read by"),
        "random": ("The runs differ in their random numbers", "first at"),
        "logic": ("The runs differ in logic", "first at"),
        "unknown": ("The runs differ for an unknown cause", "first at"),
    }[found.cause or "unknown"]
    if found.places:
        said += f", {before_place} {_places(found)}"
    said += f": {_apart(matching, result)}"
    if reference and matching.wide_gap(result) < math.inf:
        said += f", and {number(matching.wide_gap(result))} with both sides in {reference}"
    if result.kind != "output":
        gradients = " and the gradients that backward makes" if result.is_left else " and gradients"
        said += f", while the outputs{gradients if result.kind == 'change' and matching.gradients else ''} agree"
    said += "."
    if any(place.phase == "recompute" for place in found.places):
        said += " Checkpointing ran that call again with other random numbers than in forward."
    return said + _other_arguments(found)


def _other_arguments(found: Compared) -> str:
    """A sentence, after a space, on the arguments that the two calls were given differently. Without any, nothing."""
    said = []
    for name, (one, two) in found.arguments.items():
        shown = name if " " in name else f"`{name}`"  # One that was given by position is called "argument 2".
        said.append(f"{shown} is {one or 'not given'} in a and {two or 'not given'} in b")
    return f" There, {'; '.join(said)}." if said else ""


def in_precision(
    found: Compared, matching: Matching, result: PairedResult, limit: float, culprit: Blame | None, reference: str
) -> str:
    place = found.places[0]
    said = (
        f"The runs differ in precision, at {described(found, place)} on side {place.side}: {_apart(matching, result)}"
        f"{f', where rounding explains up to {number(limit)}' if limit < matching.gap(result) < math.inf else ''}, "
        f"and they agree in {reference}. "
    )
    if culprit is None:
        return f"{said}That is where side {place.side} first leaves its own {reference} run."
    if culprit.left is None:
        return f"{said}That line causes about {percent(culprit.share or 1.0)} of that side's error."
    return f"{said}With that line in float32, {percent(culprit.left)} of that side's error is left."


def miscompiled(found: Compared, letter: str, fault: Miscompilation) -> str:
    place = f", first at {_places(found)}" if found.places else f", on side {letter}"
    result = f"the {fault.result}" if fault.result.startswith("output") else fault.result
    gap = f"the gap between eager and compiled in {result} is {number(fault.gap)}"
    if fault.random:
        return (
            f"The runs differ in their random numbers{place}: {gap}, because the compiler draws other numbers. "
            "With torch._inductor.config.fallback_random = True, they agree."
        )
    said = f"The runs differ because of the compiler{place}: {'with autocast off, ' * fault.without_autocast}{gap}"
    said += f", where rounding explains up to {number(fault.explained)}. "
    return said + bisected(fault) + f" {KEEPS_CASTS}" * fault.skips_casts


def bisected(fault: Miscompilation) -> str:
    if fault.site is None:
        return "The gap stays when dynamo's graphs run with no backend, so it comes from tracing."
    if fault.suspects > 1:
        return f"It is one of the {fault.suspects} calls up to that one, which the backend would not compile apart."
    return (
        "The results agree while the backend has only the calls before that one, and part once it has that one too "
        f"({count(fault.compilations, 'compilation')})."
    )


def compiled_in_file(matching: Matching, result: PairedResult) -> str:
    return (
        f"The runs differ because of the compiler: {_apart(matching, result)}, and "
        f"{number(matching.eager_gap(result))} when both run eagerly. To find the line, compare the compiled code with "
        "the eager code on the machine that it runs on."
    )


def raises(found: Compared, failure: Failure) -> str:
    place = found.places[0]
    when = {"compiler": " once it is compiled", "precision": ", which it does not in float32"}.get(
        found.cause or "", ""
    )
    at = f" at {described(found, place)}" if place.site else ""
    message = failure.message.strip().partition("\n")[0].rstrip(".")
    return f"The runs differ: side {place.side} raises {failure.kind}{at}{when}: {message}. No values were compared."


def both_raise(one: Failure, two: Failure) -> str:
    return f"Both sides raise, so there are no outputs to compare: a raises {one.kind}, and b raises {two.kind}."


def closer(result: PairedResult, one: float, two: float, reference: str) -> str:
    return f"From its own {reference} run, a is {number(one)} away in {_named(result)}, and b is {number(two)} away."


def flipped(found: Compared, place: Place) -> str:
    return f"Rounding has changed a close choice, first at {described(found, place)}. What follows may differ by more."


def no_single_line(letter: str, has_searched: bool) -> str:
    return f"Side {letter} rounds more than the other{', and no single line causes that' if has_searched else ''}."


def _why_blurred(blur: Blur) -> str:
    if blur.reason == "no_reference":
        return f"side {blur.side} raises {blur.name} in float32"
    if blur.reason == "rounded_leaf":
        return f"{blur.name or 'a tensor'} is {blur.dtypes[0]} in a and {blur.dtypes[1]} in b"
    if blur.reason == "leak":
        return f"`{blur.name}` stays in half precision in the float32 run"
    if blur.reason == "rounded_merge":
        return f"{blur.name} of side {blur.side} is stored in {blur.dtypes[0]}, and the other side lacks it"
    return "the sides add to earlier gradients that are not quite equal"


def caveats(matching: Matching, blur: Blur | None, found: Compared) -> Iterator[str]:
    """What was not compared, or not exactly."""
    if blur:
        yield f"A difference in logic as small as rounding could not be seen, because {_why_blurred(blur)}."
        if any(result.trains for result in matching.changes):
            yield f"Nor could one of up to {percent(LOST_CHANGE)} in the updates of the weights."
    for side in matching.sides:
        if names := matching.unpaired(side, matching.outputs, side.outputs):
            yield f"Not compared, for lack of a counterpart: {listing(names)} of side {side.letter}."
    if found.verdict == "differs" and (objects := _objects_left_out(matching)):
        yield f"Not compared: the tensors inside {objects}."
    trained = [[i for i in side.leaves if side.values[i].trains and side.values[i].name] for side in matching.sides]
    modes = [side.runs.recording.settings.mode == "train" for side in matching.sides]
    if any(modes) and any(trained) and not matching.made_gradients:
        yield f"The gradients were not compared: {_why_no_gradients(matching, modes)}."
    elif matching.made_gradients:
        for side, own in zip(matching.sides, trained, strict=True):
            if names := matching.unpaired(side, matching.made_gradients, own):
                yield f"Not compared, for lack of a counterpart: the gradient of {listing(names)} in {side.letter}."
    for side in matching.sides:
        changed = [index for name, index in side.changes.items() if side.is_changed(index) and not name.endswith(GRAD)]
        if names := matching.unpaired(side, matching.changes, changed):
            yield f"Not compared, for lack of a counterpart: the change of {listing(names)} in {side.letter}."
    clearing = [side.letter for side in matching.sides if side.runs.given.clears_gradients]
    if len(clearing) == 1 and not any(side.runs.recording.made_up_loss for side in matching.sides):
        yield f"Only side {clearing[0]} ends with no `.grad`. A next step of the other side must clear it first."
    if found.verdict != "identical" and any(map(matching.is_estimated, matching.results)):
        yield "Some of these gaps are estimated from random projections, to about a third of their size."
    if any(side.runs.compiled for side in matching.sides):
        yield "Compiled code gives only its results. Other values are those of the same code run eagerly."


def _why_no_gradients(matching: Matching, modes: list[bool]) -> str:
    if not all(modes):
        return f"only side {'ab'[modes[1]]} ran backward"
    if any(side.runs.recording.made_up_loss for side in matching.sides):
        return "no weight trains on both sides under one loss. Pass the same loss= to both captures"
    return "no weight that trains has a counterpart"
