"""The same values with other strides: of the operands, and of the incoming gradient."""

from __future__ import annotations

from typing import NamedTuple

from ...analysis.words import listing
from ..attempts import gradients_under
from ..conditions import Condition, Family
from ..example import Operand
from ..survey import OpSurvey


class Strides(NamedTuple):
    """`words` describe it in a sentence. Its `template` applies to tensors of these ranks."""

    name: str
    words: str
    template: str
    least_rank: int = 1
    greatest_rank: int = 64

    def fits(self, rank: int) -> bool:
        return self.least_rank <= rank <= self.greatest_rank


_CONTIGUOUS = Strides("contiguous", "contiguous", "{0}.contiguous()")
_TRANSPOSED = Strides("transposed", "transposed in memory", "{0}.mT.contiguous().mT", 2)
_STRIDED = Strides("strided", "strided, as by [..., ::2]", "torch.stack([torch.ones_like({0}), {0}], -1)[..., 1]")
_EXPANDED = Strides("expanded", "expanded from one row", "{0}[:1].expand_as({0})", 2)
_OF_OPERANDS = (
    _TRANSPOSED,
    Strides("permuted", "permuted in memory", "{0}.transpose(0, 1).contiguous().transpose(0, 1)", 3),
    Strides("channels_last", "in channels_last", "{0}.contiguous(memory_format=torch.channels_last)", 4, 4),
    Strides("sliced", "cut from a wider tensor", "torch.cat([torch.ones_like({0}), {0}], -1).chunk(2, -1)[1]"),
    _STRIDED,
    Strides("offset", "at an offset in its memory", "torch.cat([{0}[-1:], {0}])[1:]"),
)
_OF_GRADIENTS = (
    Strides("expanded", "one number expanded, as sum() and mean() give", "{0}.new_ones(()).expand({0}.shape)"),
    _TRANSPOSED,
    _STRIDED,
)


def try_layouts(survey: OpSurvey) -> None:
    operands = [operand for operand in survey.example.varying if not operand.places and operand.tensor.numel() > 1]
    if not all(operand.tensor.is_contiguous() for operand in operands):
        survey.attempt(_laid_out(survey, operands, _CONTIGUOUS))
    for layout in _OF_OPERANDS:
        if fitting := [operand for operand in operands if layout.fits(operand.tensor.dim())]:
            _try_together_and_alone(survey, fitting, layout)
    # An expanded operand has other values, and cannot be written.
    written = [*survey.first.in_place, *(damage.name for damage in survey.first.damages)]
    for operand in survey.structure.free(operands):
        if operand.is_float and _EXPANDED.fits(operand.tensor.dim()) and operand.name not in written:
            survey.attempt(_laid_out(survey, [operand], _EXPANDED))
            break


def _try_together_and_alone(survey: OpSurvey, operands: list[Operand], layout: Strides) -> None:
    together = survey.attempt(_laid_out(survey, operands, layout))
    if len(operands) == 1:
        return
    # Where one operand is refused, the others may still be misread.
    if together.wrong or (together.failure and layout is _STRIDED):
        alone = operands
    elif layout is _TRANSPOSED:
        alone = operands[:1]  # A kernel that goes by flat offsets is right for as long as all have one layout.
    else:
        alone = []
    for operand in alone:
        survey.attempt(_laid_out(survey, [operand], layout))


def _laid_out(survey: OpSurvey, operands: list[Operand], layout: Strides) -> Condition:
    names = listing([operand.path for operand in operands])
    varied = tuple(operand.name for operand in operands)
    condition = survey.usual.then(operands, layout.template)
    name, phrase = f"{names} {layout.name}", f"With {names} {layout.words}"
    return condition.variant(Family.LAYOUT, name, phrase, varied=varied, is_expanded=layout is _EXPANDED)


def try_incoming_gradients(survey: OpSurvey) -> None:
    outputs, usual = survey.subject.differentiated, survey.usual
    if not (outputs and gradients_under(usual)):
        return
    rank = max(survey.tester.meeting.output_ranks[name] for name in outputs)
    for layout in _OF_GRADIENTS:
        if layout.fits(rank):
            name, phrase = f"{layout.name} gradient", f"With an incoming gradient that is {layout.words}"
            changes = {"incoming": layout.template.format("dy"), "is_expanded": layout.name == "expanded"}
            survey.attempt(usual.variant(Family.GRADIENT_LAYOUT, name, phrase, **changes))
    if len(outputs) > 1:
        for output in outputs[:2]:
            name, phrase = f"gradient for {output} alone", f"When only {output} gets a gradient"
            survey.attempt(usual.variant(Family.MODE, name, phrase, only_output=output))
