"""What a watch that found no fault has seen, as sentences."""

from __future__ import annotations

from collections.abc import Sequence

from ..analysis.words import count


def all_finite(steps: int, inference: bool, spike: float | None, has_optimizer: bool, rank: int | None) -> str:
    what = "losses, gradients and updated weights" if has_optimizer else "losses and gradients"
    what = "outputs had no NaN or +inf" if inference else f"{what} were finite"
    spikes = f", and none was {spike:g} times its recent median" if spike else ""
    where = "" if rank is None else f" on rank {rank}"
    return f"No fault in {count(steps, 'step')}{where}: their {what}{spikes}."


def skipped(total: int, latest: Sequence[int]) -> str:
    listed = ", ".join(map(str, latest))
    which = f"the last of them {listed}" if total > len(latest) else listed
    return f"That leaves out {count(total, 'step')} ({which}) whose gradients overflowed in a search for a loss scale."


def in_doubt(steps: int) -> str:
    return (
        f"The gradients overflowed in the last {count(steps, 'step')}, which could not run again without the loss "
        "scale. Only more steps can tell whether a lower scale cures that."
    )


def unchecked(met_compiled_code: bool) -> str:
    hidden = "any overflow that a later op hides within compiled code"
    if not met_compiled_code:
        hidden = "overflows that a later op hides, but in a sample of the steps"
    return f"Not checked: accuracy against float32, and {hidden}. --diagnose checks one step in full."
