"""Other ways to call the op on the same values: grad modes, a second backward or call, and compiled."""

from __future__ import annotations

from dataclasses import replace

from ...analysis.words import listing
from ..conditions import OWN_BACKEND, Family, Reuse
from ..survey import OpSurvey

_MOST_TRAINED_ALONE = 3


def try_grad_modes(survey: OpSurvey) -> None:
    usual, everything = survey.usual, frozenset(survey.example.operands)
    survey.attempt(usual.variant(Family.MODE, "no_grad", "Under no_grad", mode="no_grad"))
    phrase = "Under inference_mode, with no operand that requires a gradient"
    survey.attempt(usual.variant(Family.MODE, "inference_mode", phrase, mode="inference", frozen=everything))

    trained = [operand for operand in survey.example.of_op if operand.tensor.requires_grad]
    if len(trained) < 2 or not survey.subject.differentiated:
        return
    choices = [[operand] for operand in trained[:_MOST_TRAINED_ALONE]]
    if len(trained) > _MOST_TRAINED_ALONE:
        choices.append(trained[_MOST_TRAINED_ALONE:])
    for chosen in choices:
        names = listing([operand.path for operand in chosen])
        frozen = everything - {operand.name for operand in chosen}
        phrase = f"When only {names} {'requires' if len(chosen) == 1 else 'require'} a gradient"
        survey.attempt(usual.variant(Family.MODE, f"gradient for {names} alone", phrase, frozen=frozen))


def try_reuse(survey: OpSurvey) -> None:
    usual = survey.usual
    if survey.subject.differentiated:
        phrase = "In a second backward through the same graph"
        survey.attempt(usual.variant(Family.REUSE, "second backward", phrase, reuse=Reuse.SECOND_BACKWARD))
    free = survey.structure.free(survey.example.varying)
    if survey.first.blanks:
        name, phrase = "used memory", "When new memory holds large numbers from earlier work"
        survey.attempt(usual.variant(Family.REUSE, name, phrase, has_finite_poison=True))
    varied = tuple(operand.name for operand in free if operand.is_float and operand.tensor.dim())
    phrase = "When the op is called again before its results are used"
    survey.attempt(usual.variant(Family.REUSE, "second call", phrase, reuse=Reuse.SECOND_FORWARD, varied=varied))


def try_compiled(survey: OpSurvey) -> None:
    if survey.first.has_bare_kernel:
        survey.left_out.append("The graphs of torch.compile: dynamo cannot trace a kernel under Triton's interpreter.")
        return
    if survey.tester.meeting.is_random:
        survey.left_out.append("The graphs of torch.compile, since the op draws random numbers.")
        return
    usual = survey.usual
    whole = usual.variant(Family.COMPILED, "dynamo", "When compiled by dynamo", backend="eager")
    fullgraph = survey.attempt(whole).failure is None
    if not fullgraph:
        survey.attempt(replace(whole, name="dynamo, with graph breaks", fullgraph=False))
    phrase = "When compiled by dynamo and AOTAutograd"
    survey.attempt(usual.variant(Family.COMPILED, "AOTAutograd", phrase, backend="aot_eager", fullgraph=fullgraph))
    if survey.subject.program.was_compiled:
        phrase = "When compiled as you gave it"
        survey.attempt(usual.variant(Family.COMPILED, "your own backend", phrase, backend=OWN_BACKEND, fullgraph=False))
