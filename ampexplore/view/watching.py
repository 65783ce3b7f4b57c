"""What a watch that found no fault has seen, as sentences."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ..analysis.words import count


def all_finite(steps: int, inference: bool, spike: float | None, has_optimizer: bool, rank: int | None) -> str:
    what = "losses, gradients and updated weights" if has_optimizer else "losses and gradients"
    what = "outputs had no NaN or +inf" if inference else f"{what} were finite"
    spikes = f", and none was {spike:g} times its recent median" if spike else ""
    where = "" if rank is None else f" on rank {rank}"
    return f"No fault in {count(steps, 'step')}{where}: their {what}{spikes}."


def skipped(total: int, latest: Sequence[int], has_untried: bool) -> str:
    listed = ", ".join(map(str, latest))
    which = f"the last of them {listed}" if total > len(latest) else listed
    said = f"That leaves out {count(total, 'step')} ({which}) whose gradients overflowed in a search for a loss scale."
    return said + " Not all ran again without the scale, so a NaN that came only once may be among them." * has_untried


def passed_over(step: int, file: str, line: int) -> str:
    return (
        f"In step {step:,}, a number from {os.path.basename(file)}:{line} was inf or NaN. The loop did not train on "
        "it, so it was taken for no loss."
    )


def starts_spoilt(step: int) -> str:
    return (
        "The inf or NaN was made before the part that ran again, so the line shown only reads it. Look at the batch, "
        f"and at what the loop computes without gradients or writes by hand, in step {step:,} and the one before."
    )


def in_doubt(steps: int) -> str:
    return (
        f"The gradients overflowed in the last {count(steps, 'step')}, which could not run again without the loss "
        "scale. Only more steps can tell whether a lower scale cures that."
    )


def unchecked(met_compiled_code: bool, inference: bool) -> str:
    hidden = "any overflow that a later op hides within compiled code"
    if not met_compiled_code:
        hidden = "overflows that a later op hides, but in a sample of the steps"
    stored = (
        "Buffers, optimizer state and weights written by hand were checked in a sample of the steps and at the end. "
    )
    return (
        f"{stored * (not inference)}Not checked: accuracy against float32, and {hidden}. "
        "--diagnose checks one step in full."
    )
