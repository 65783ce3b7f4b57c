"""The check of an op, from first call to verdict.

1. `meeting.py` calls the op and its reference on the example, and pairs their outputs.
2. `families/` chooses conditions. `tester.py` tries each, and `cells.py` has the judge compare each result with the
   reference's wide run.
3. `faults.py` groups what is wrong by its cause.
4. Each fault gets its words, its lines of plain torch and, if its cause is in Python, a patch that has been run.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..analysis.masks import NO_MASK, Masks, unmasked_outputs
from ..model.finding import SEVERITIES
from ..model.op_check import OpFinding, OpVerdict
from ..model.recording import Recording
from ..model.thresholds import LEAST_MASK
from ..runtime.internals import dynamo_tables, frames
from ..runtime.program.names import Names
from . import families
from .captures import program_under, recorded
from .conditions import Condition, Family
from .coverage import add_coverage
from .definitions import Definitions, definitions_in, site_of
from .example import Example
from .faults import OpFault, faults_in
from .judging import OutputMasks
from .meeting import Meeting, meet
from .patches import Patcher
from .reproduction import Reproduction
from .sentences import finding_of, notes_on
from .subject import Subject
from .survey import OpSurvey
from .tester import DeviceLost, Tester


class CheckedOp(NamedTuple):
    """`recording` has no stage, only the source lines of the findings."""

    verdict: OpVerdict
    conditions: dict[str, Condition]
    recording: Recording


def check(subject: Subject, further: list[Example], compiled: bool, report: Callable[[str], None]) -> CheckedOp:
    if compiled:
        dynamo_tables.fill_before_patching()
    with subject.session():
        meeting = meet(subject)
    tester = Tester(subject, meeting, _masks(subject, meeting))
    survey, verdict = OpSurvey(tester, report), OpVerdict()
    faults: list[OpFault] | None = None
    # Once the device is lost, putting its state back raises too.
    with suppress(torch.AcceleratorError), subject.session():
        try:
            families.try_all(survey, further, compiled)
            faults = faults_in(survey.attempts.values(), tester.attempt)
        except DeviceLost as lost:
            verdict.findings.append(_loss_of_device(lost))
            verdict.incomplete.append(
                f'The conditions after "{lost.condition.name}", which ended the device\'s context.'
            )
    can_run = faults is not None
    if faults is None:
        faults = faults_in(survey.attempts.values(), None)
    if not compiled:
        survey.left_out.append("The graphs of torch.compile, which were not asked for.")
    verdict.calls = subject.calls
    verdict.findings += _findings(tester, survey, faults, can_run, report)
    verdict.findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    attempts = sorted(survey.attempts.values(), key=lambda attempt: list(Family).index(attempt.condition.family))
    verdict.cells = [cell for attempt in attempts for cell in attempt.cells]
    verdict.families = {attempt.condition.name: attempt.condition.family.heading for attempt in attempts}
    if attempts:
        add_coverage(verdict, tester, survey)
    recording = Recording("", subject.program.settings, str(torch.__version__))
    frames.add_sources([site for finding in verdict.findings for site in finding.sites], recording.sources)
    return CheckedOp(verdict, {attempt.condition.name: attempt.condition for attempt in attempts}, recording)


def _masks(subject: Subject, meeting: Meeting) -> Masks:
    """The recorder tells a mask from a large result by where it comes from. The op may mask with another constant."""
    if not (meeting.may_mask and subject.reference):
        return OutputMasks({})
    program = program_under(subject, replace(Condition.of(subject.example), mode="no_grad"))
    names = Names(subject.reference, program.args, program.kwargs)
    recording = recorded(replace(program, fn=subject.reference, names=names))[1]
    masks, unmasked = Masks(recording), unmasked_outputs(recording)
    with_inf = {output.name for output in recording.evidence.outputs if output.nonfinite} - unmasked
    edges = {}
    for theirs, ours in subject.output_names.items():
        edge = masks.edge_of_output(theirs)
        if edge != NO_MASK or theirs in with_inf:
            edges[ours] = math.copysign(LEAST_MASK, edge)
    return OutputMasks(edges)


def _findings(
    tester: Tester, survey: OpSurvey, faults: list[OpFault], can_run: bool, report: Callable[[str], None]
) -> list[OpFinding]:
    subject = tester.subject
    definitions = Definitions(site_of(subject.program.fn), [], [], [])
    first = next(iter(survey.attempts.values()), None)
    # A kernel that writes past what it allocates must not run without the room that the check leaves there.
    is_safe = can_run and not (first and any(damage.is_outside for damage in first.damages))
    if faults and first and is_safe:
        recording = recorded(program_under(subject, first.condition))[1]
        definitions = definitions_in(subject.program.fn, recording, first.custom_ops)
    op = _spelled(subject.program.fn, "op")
    reference = _spelled(subject.reference, "reference", taken=op)
    findings = []
    for fault in faults:
        finding = finding_of(fault, definitions, subject.program.settings.rules)
        finding.code = Reproduction(subject, fault, op, reference).code()
        report(f"a patch for {fault.check}")
        may_patch = is_safe and finding.severity != "note"
        if first and may_patch and (patch := Patcher(tester, fault, definitions, first).patch()):
            finding.patch, finding.fix, finding.confirmed = patch
        findings.append(finding)
    return [*findings, *notes_on(survey, definitions)]


def _loss_of_device(lost: DeviceLost) -> OpFinding:
    message = f"{lost.condition.phrase}, the device stops answering, as after an access out of bounds: {lost}."
    return OpFinding("op-out-of-bounds", "error", message, condition=lost.condition.name)


def _spelled(fn: Any, otherwise: str, taken: str = "") -> str:
    """What a script most likely calls a function."""
    owner = getattr(fn, "__self__", None)
    name = getattr(fn, "__qualname__", "") if site_of(fn) else ""
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        name = f"{owner.__name__}.apply"
    is_plain = all(part.isidentifier() for part in name.split(".")) and not isinstance(owner, torch.nn.Module)
    return name if is_plain and name != taken else otherwise
