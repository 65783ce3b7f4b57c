"""What a comparison can ask of one side. Nothing here needs torch, so that files are compared without it."""

from __future__ import annotations

from ..analysis.compare.saved import unpacked
from ..analysis.compare.side import Runs
from ..model.comparison import Blame
from ..model.deviation import Deviation, ResultKind
from ..model.miscompilation import Miscompilation
from ..model.recording import Recording, Source
from ..model.sketches import SketchedRun, Sketches


class Witness(Runs):
    """A file can answer only from the runs that it holds. A live capture makes further ones."""

    is_live = False
    sources: dict[str, Source]
    notes: list[str]

    def float64(self) -> SketchedRun | None:
        raise NotImplementedError

    def deviation(self, kind: ResultKind, name: str) -> Deviation | None:
        """What the judge says of one result of the eager code, against this side's own float32 run."""
        return None

    def blame(self, result: Deviation) -> Blame | None:
        """The line that the search of a diagnosis finds for a result that is off."""
        return None

    def miscompilation(self, is_suspected: bool) -> Miscompilation | None:
        return None


class SavedRuns(Witness):
    def __init__(self, recording: Recording, sketches: Sketches) -> None:
        compiled = sketches.compiled and unpacked(sketches.compiled)
        super().__init__(recording, unpacked(sketches.given), unpacked(sketches.float32), compiled)
        self.sources, self.notes = recording.sources, []
        self._float64 = sketches.float64 and unpacked(sketches.float64)

    def float64(self) -> SketchedRun | None:
        return self._float64
