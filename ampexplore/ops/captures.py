"""The op under one condition as a `Program`, which the recorder can capture like any other code."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..model.recording import Recording
from ..recorder import stages
from ..runtime.internals.dispatcher import unobserved
from ..runtime.program.names import Names
from ..runtime.program.program import History, Program
from .calling import Incoming, all_outputs_in, operand_under
from .conditions import Condition
from .guards import GuardedCopy
from .subject import Subject


def program_under(subject: Subject, condition: Condition) -> Program:
    """Its operands have room around them, so that a kernel which runs past them cannot end the process."""
    tensors = {}
    for name, source in condition.tensors(subject.seed).items():
        operand = condition.example.operands[name]
        tensors[name], _ = operand_under(condition, operand, source, _with_room)
    args, kwargs = condition.example.call_with(tensors, condition.numbers)
    program = subject.program
    settings = replace(program.settings, mode=condition.mode, autocast=condition.autocast is not None)
    if condition.autocast or condition.dtype in ("float16", "bfloat16"):
        settings = replace(settings, dtype=condition.autocast or condition.dtype or settings.dtype)
    with condition.example.held(tensors):
        names = Names(program.fn, args, kwargs)
    loss = partial(_loss, subject.incoming(condition)) if subject.differentiated else None
    region = partial(condition.example.held, tensors)
    return replace(
        program, args=args, kwargs=kwargs, names=names, settings=settings, loss=loss, region=region, history=History()
    )


def recorded(program: Program) -> tuple[Program, Recording]:
    """Capture a program's eager stage."""
    recording = Recording("", program.settings, str(torch.__version__))
    return stages.add_eager(program, recording)[0], recording


def _with_room(source: torch.Tensor) -> torch.Tensor:
    return GuardedCopy(source, 0).tensor


def _loss(incoming: Incoming, returned: Any) -> torch.Tensor:
    outputs = [(name, output) for name, output in all_outputs_in(returned).items() if output.requires_grad]
    terms = []
    for name, output in outputs:
        with unobserved():
            gradient = incoming(name, output)
            gradient = None if gradient is None else _with_room(gradient)
        if gradient is not None:
            terms.append(IncomingGradient.apply(output, gradient))
    return sum(terms[1:], terms[0]) if terms else torch.zeros(())


class IncomingGradient(torch.autograd.Function):
    """A loss that hands an output this very gradient, with its strides."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        ctx.gradient = gradient
        return output.new_zeros((), dtype=output.dtype.to_real())

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        return ctx.gradient, None
