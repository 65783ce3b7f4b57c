"""Where the compiled code differs from the eager code: in success, in dtype or in its results."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from ...model.accuracy import CallSite
from ...model.diff import Difference
from ...model.dtypes import HALVES, is_float
from ...model.finding import Severity, Trial
from ...model.graph import Node
from ...model.miscompilation import Miscompilation
from ...model.recording import Recording
from ...model.thresholds import FLIPPED_SHARE
from ..accuracy import line_of
from ..compare.sentences import bisected
from ..diff import BOTH_AOT_STAGES, StageSide, compare, stages_needed
from ..words import listing, percent
from . import errors
from .facts import Candidate, Facts

CHECKS = (
    "compile-fails",
    "compile-backward-autocast",
    "compile-dtype-differs",
    "compile-result-differs",
    "fake-kernel-dtype",
)

_RANDOM = re.compile(r"\.(rand|bernoulli|normal|uniform|multinomial|poisson|exponential|native_dropout|rrelu)")


def check(facts: Facts) -> Iterator[Candidate]:
    wrong_fakes = list(_wrong_fakes(facts))
    yield from wrong_fakes or _differences(facts)


def _wrong_fakes(facts: Facts) -> Iterator[Candidate]:
    """Whatever else differs in the compiled code may follow from these."""
    for wrong in facts.diagnosis.wrong_fakes:
        node = facts.by_id[wrong.node_id]
        yield Candidate(
            "fake-kernel-dtype",
            "warning",
            f"For {listing([value.dtype for value in node.inputs])}, the fake kernel of {node.call.name} gives "
            f"{listing(list(wrong.dtypes))}, and its real kernel {listing([value.dtype for value in node.outputs])}. "
            "The compiler trusts the fake one, so compiled code can read the result's bytes as the wrong dtype.",
            "Give the fake result the dtype that the kernel returns.",
            [node],
            wrong.site,
        )


def _differences(facts: Facts) -> Iterator[Candidate]:
    diagnosis, recording = facts.diagnosis, facts.recording
    compiled, mixed, causes = diagnosis.compiled, diagnosis.mixed or Trial(), diagnosis.differences
    stages = stages_needed(BOTH_AOT_STAGES, facts.settings.mode)
    if compiled is None and recording.uses_compile and all(name in recording.stages for name in stages):
        compiled, causes = Trial(StageSide(recording, BOTH_AOT_STAGES).failure), dtype_differences(recording)
    if compiled is None or facts.failure or miscast_on_cpu(recording, causes):
        return
    if failure := compiled.failure:
        nodes = _nodes(facts, causes[0]) if causes else []
        fix = "Keep this part out of the graph, with `torch.compiler.disable`."
        message = f"The code runs in eager mode and fails when it is compiled. {errors.quoted(failure)}."
        if causes:
            message += f" The dtypes first differ in {causes[0].call} at {facts.place(causes[0].site)}: {causes[0].why}"
        yield Candidate("compile-fails", "error", message, fix, nodes, failure.site, failure.phase)
        return
    harm = _harm(mixed, compiled)
    severity: Severity = "error" if mixed.sound and not compiled.sound else "warning"
    demoted = list(filter(is_demoted, causes))
    changed = [name for name, dtype in mixed.dtypes.items() if compiled.dtypes.get(name, dtype) != dtype]
    setting = 'torch._functorch.config.backward_pass_autocast = "off"'
    setting = f":\n{setting}" if diagnosis.backward_setting_helps else f", with `{setting}`."
    for cause in demoted:
        assert cause.a and cause.b
        yield Candidate(
            "compile-backward-autocast",
            severity,
            f"{cause.call} is differentiated in {cause.a.dtype} in eager mode and in {cause.b.dtype} when compiled: "
            f"AOTAutograd traces backward under the autocast state around the compiled call.{harm}",
            f"Tell the compiler that backward runs outside the region{setting}",
            _nodes(facts, cause),
            cause.site,
            confirmed="With that setting, backward has eager's dtypes." if diagnosis.backward_setting_helps else "",
        )
    others = [cause for cause in causes if not is_demoted(cause)]
    fault = diagnosis.miscompilation
    if fault and not changed and not (demoted and fault.phase == "backward"):
        yield _miscompiled(facts, fault, severity, others)
        return
    if not (changed or (harm and not demoted) or others):
        return
    name = changed[0] if changed else compiled.worst_output.name if compiled.worst_output else ""
    makers = [facts.by_id[output.node_id] for output in facts.evidence.outputs if output.name == name]
    why = f" The first difference is in {others[0].call}: {others[0].why}" if others else ""
    nodes, site = (_nodes(facts, others[0]), others[0].site) if others else (makers, None)
    fix = "Convert the result of this line to the dtype that you mean."
    if changed:
        message = f"The {name} is {mixed.dtypes[name]} in eager mode and {compiled.dtypes[name]} when compiled."
        yield Candidate("compile-dtype-differs", severity, message + harm + why, fix, nodes, site)
    elif harm and not demoted:
        fix = fix if others else "Capture torch.compile(model) too, and find the line with ax.compare."
        yield Candidate("compile-result-differs", severity, (harm + why).strip(), fix, nodes, site)
    else:
        message = f"The results agree, though some dtypes differ when the code is compiled.{why}"
        yield Candidate("compile-dtype-differs", "note", message, "", nodes, site)


def _miscompiled(facts: Facts, fault: Miscompilation, severity: Severity, others: list[Difference]) -> Candidate:
    size = "inf or NaN on one side only" if fault.gap == math.inf else f"off by {percent(fault.gap)}"
    result = fault.result.removeprefix("the ")
    message = (
        f"Compiled by your backend{' with autocast off' * fault.without_autocast}, the {result} "
        f"{'are' if result == 'gradients' else 'is'} {size} against eager mode, where rounding explains up to "
        f"{percent(fault.explained)}. "
    )
    site = line_of(fault.site) if fault.site else None
    if fault.site:
        message += f"They first part at {'the backward of ' * (fault.phase != 'forward')}{fault.site.call}. "
    why = "".join(f" {cause.why}" for cause in others[:1] if cause.site == site)
    at_line = [node for node in facts.nodes if site and node.call.site == site and node.call.phase == fault.phase]
    nodes = [node for node in at_line if CallSite.of(node.call) == fault.site] or at_line
    if site is None:  # Dynamo traced other code, so there is only the line that made the result.
        nodes = [facts.by_id[output.node_id] for output in facts.evidence.outputs if output.name == fault.result]
    fix, confirmed = "Keep this line out of the graph, in a function of its own under `torch.compiler.disable`.", ""
    if fault.skips_casts:
        fix = (
            "Inductor skips roundings to half precision within a fused kernel. Make it round as eager does:\n"
            "torch._inductor.config.emulate_precision_casts = True"
        )
        confirmed = "With that setting, the compiled results are within rounding of the eager ones."
    message += bisected(fault) + why
    return Candidate("compile-result-differs", severity, message, fix, nodes, site, fault.phase, confirmed=confirmed)


def dtype_differences(recording: Recording) -> list[Difference]:
    """The calls that have other dtypes in the AOT stages, without those that merely follow from them."""
    return [
        cause
        for cause in compare(StageSide(recording), StageSide(recording, BOTH_AOT_STAGES)).causes
        if cause.kind == "dtype"
    ]


def miscast_on_cpu(recording: Recording, causes: list[Difference]) -> list[str]:
    """The places where the difference is the imitation's own, which casts the CPU's tensors too in compiled code."""
    return [recording.place(cause.site) for cause in causes if cause.site in recording.lines_on_cpu]


def draws_numbers(recording: Recording) -> bool:
    """Compiled code need not draw the same ones."""
    scalars = recording.evidence.scalars
    nodes = recording.stages["eager"].nodes
    return any(_RANDOM.search(node.op) or scalars.get(node.id, {}).get("dropout_p") for node in nodes)


def is_demoted(cause: Difference) -> bool:
    a, b = cause.a, cause.b
    return bool(cause.phase == "backward" and a and b and a.dtype not in HALVES and b.dtype in HALVES)


def _harm(mixed: Trial, compiled: Trial) -> str:
    if mixed.sound and not compiled.sound:
        what = "gradients" if compiled.finite_outputs else "outputs"
        return f" The compiled {what} are inf or NaN, and the eager ones finite."
    for found in compiled.off:
        is_choice = not is_float(compiled.dtypes.get(found.name, "float32"))
        if found.kind == "output" and found.is_grave and not (is_choice and found.error < FLIPPED_SHARE):
            return f" The compiled {found.name} is {percent(found.error)} away from the eager one."
    for found in compiled.of_kind("gradients"):
        # Gradients that rounding ruins in eager mode are as far from those of any other run.
        eager = mixed.deviation_like(found)
        if found.is_grave and not (eager and (eager.is_noise or eager.error > found.tolerance)):
            return f" The compiled gradients are {percent(found.error)} away from the eager ones."
    return ""


def _nodes(facts: Facts, cause: Difference) -> list[Node]:
    return [facts.by_id[side.node_id] for side in (cause.a, cause.b) if side and side.node_id]
