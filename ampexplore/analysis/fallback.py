"""The note that a run under imitated rules is not the one that the device would make."""

from __future__ import annotations

from ..model.graph import Stage
from ..model.recording import Recording, Settings

_WARNING = "THIS MAY NOT BE THE RUN THAT YOU MEANT: "


def note(stage: Stage, settings: Settings, chose_cpu_at: str | None) -> str | None:
    """`chose_cpu_at` is the line at which a library put the model on the CPU, if nothing went to the device."""
    device = settings.rules.upper()
    if chose_cpu_at:
        return (
            f"{_WARNING}a library chose the CPU at {chose_cpu_at}, so its dtype and GradScaler may not be those "
            f'that it chooses for {device}. Remove what asks for the CPU, such as use_cpu=True or accelerator="cpu", '
            "and set the library up inside the capture."
        )
    floats = {value.dtype for node in stage.nodes for value in node.outputs if "float" in value.dtype}
    is_plain = floats and floats <= {"float32", "float64"} and not any(node.autocast for node in stage.nodes)
    if settings.recorded and is_plain and not stage.failure:
        return (
            f"{_WARNING}nothing ran in an autocast region or in half precision, so {device}'s autocast had no effect. "
            "If the code asks for mixed precision, it has fallen back to float32 on the CPU."
        )
    return None


def of(recording: Recording) -> str | None:
    return next((note for note in recording.stages["eager"].notes if note.startswith(_WARNING)), None)
