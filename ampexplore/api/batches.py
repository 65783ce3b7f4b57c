"""`inputs=`: further batches for the code of a capture."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..analysis.batches import worst_of
from ..model.accuracy import Accuracy
from .captured import Captured

if TYPE_CHECKING:
    from ..diagnose.fitting import CapturedBatch
    from ..runtime.internals.ops import Args, Kwargs
    from ..runtime.program.program import Program


def worst_accuracy(run: Captured, inputs: Iterable[Any] | None) -> Accuracy:
    """The capture keeps only the figures of its own batch."""
    if inputs is None:
        return run.measured("accuracy()")
    others = captures_on(inputs, run.step("accuracy(inputs=...)"))
    return worst_of([run.measured("accuracy()"), *(other.measured("accuracy()") for other in others)])


def batches_of(run: Captured, inputs: Iterable[Any] | None, work: str) -> list[CapturedBatch]:
    """The capture's own batch, and then each of `inputs`."""
    first = run.step(work)
    return [first, *(other.step(work) for other in captures_on(() if inputs is None else inputs, first))]


def captures_on(inputs: Iterable[Any], first: CapturedBatch) -> Iterator[Captured]:
    """A capture of the same code, weights and settings for each batch. Their outputs are on the host."""
    import torch

    from ..runtime.internals.structures import map_tensors
    from ..runtime.program.program import History

    program = first.program
    title = first.recording.title
    for index, (args, kwargs) in enumerate(calls_in(inputs, program)):
        names = program.names.with_arguments(program.fn, args, kwargs)
        further = replace(program, args=args, kwargs=kwargs, names=names, history=History())
        run = Captured.of(further, title)
        run.output = map_tensors(torch.Tensor.cpu, run.output)
        if isinstance(run.exception, TypeError) and not run.recording.stages["eager"].nodes:
            raise TypeError(f"inputs[{index}] does not fit the captured call: {run.exception}")
        yield run


def calls_in(inputs: Iterable[Any], program: Program) -> Iterator[tuple[Args, Kwargs]]:
    """The arguments with which the program is called for each batch."""
    import torch

    if isinstance(inputs, (torch.Tensor, Mapping, str)) or not isinstance(inputs, Iterable):
        raise TypeError(f"inputs= must be an iterable of batches, not {type(inputs).__name__}. For one, pass [batch].")
    for index, batch in enumerate(inputs):
        yield _arguments(batch, program, f"inputs[{index}]")


def _arguments(batch: Any, program: Program, name: str) -> tuple[Args, Kwargs]:
    """Captured keyword arguments that hold no tensor are options and no part of a batch, so they stay."""
    import torch

    from ..runtime.internals.structures import all_tensors

    options = {key: value for key, value in program.kwargs.items() if not any(True for _ in all_tensors(value))}
    only = program.args[0] if len(program.args) == 1 else None
    is_sequence = isinstance(batch, (tuple, list))
    # Code that takes its batch as one argument gets it so, as it comes from a DataLoader.
    is_whole = isinstance(batch, Mapping) and isinstance(only, Mapping)
    is_whole |= is_sequence and isinstance(only, (tuple, list)) and len(batch) > 1
    if is_whole or isinstance(batch, torch.Tensor):
        return (batch,), options
    if is_sequence:
        return tuple(batch), options
    if isinstance(batch, Mapping):
        return (), options | dict(batch)
    raise TypeError(
        f"{name} must be a tuple of arguments, a tensor or a mapping of keywords, not {type(batch).__name__}."
    )
