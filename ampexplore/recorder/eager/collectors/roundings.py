"""Notes where the stored tensors that a step reads were rounded before it, as far as that was seen."""

from __future__ import annotations

from dataclasses import replace

from ....model.graph import Stage
from ....runtime.internals import frames
from ....runtime.program.roundings import rounding_of
from .base import Collector


class RoundingCollector(Collector):
    def finish(self, stage: Stage) -> None:
        found = {}
        for reference, value in self.recorder.values.outside:
            tensor = reference()
            is_stored = value.role in ("buffer", "parameter")
            if is_stored and tensor is not None and (rounding := rounding_of(tensor)):
                found[value.name] = replace(rounding, name=value.name)
        self.recording.evidence.roundings = list(found.values())
        frames.add_sources({rounding.site for rounding in found.values()}, self.recording.sources)
