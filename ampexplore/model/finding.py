"""What a diagnosis says."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from .deviation import Deviation, ResultKind
from .diff import Difference
from .graph import Failure, Phase, Site
from .margin import FixMargin
from .miscompilation import Miscompilation
from .setting import Setting

Severity = Literal["error", "warning", "note"]
SEVERITIES = ("error", "warning", "note")  # The gravest first.


@dataclass(slots=True)
class Finding:
    """One cause, with its consequences.

    - `check`: a stable kebab-case name.
    - `severity`: an "error" broke this run; a "warning" is a real mistake that has not, yet; a "note" is advice.
    - `nodes`: the ids of the nodes that it is about, the cause first.
    - `user_file`, `user_line`: the user's own frame, where `file` is a library's.
    - `confirmed`: what running the code with the fix showed, if that was done and the fault went away.
    - `patch`: a unified diff of the user's source that has been run, and has removed the fault.
    """

    check: str
    severity: Severity
    message: str
    fix: str = ""
    file: str | None = None
    line: int | None = None
    module: str = ""
    phase: Phase = "forward"
    nodes: tuple[str, ...] = ()
    user_file: str | None = None
    user_line: int | None = None
    confirmed: str = ""
    patch: str | None = None

    @property
    def sites(self) -> list[Site]:
        """The blamed line, and the user's own if that is another."""
        places = ((self.file, self.line), (self.user_file, self.user_line))
        return [Site(file, line) for file, line in places if file and line]


@dataclass(slots=True)
class Trial:
    """How one more run of the code ended, and how far each of its results is from the run that it is compared with.

    `dtypes` are those of the outputs, by name.
    """

    failure: Failure | None = None
    finite_outputs: bool = True
    finite_gradients: bool = True
    dtypes: dict[str, str] = field(default_factory=dict)
    deviations: list[Deviation] = field(default_factory=list)

    @property
    def sound(self) -> bool:
        return self.failure is None and self.finite_outputs and self.finite_gradients

    @property
    def is_healthy(self) -> bool:
        return self.sound and not self.off

    @property
    def off(self) -> list[Deviation]:
        """The results that are beyond their allowance."""
        return [found for found in self.deviations if found.is_off]

    @property
    def worst(self) -> Deviation | None:
        """Of those that are off. Gradients inherit the errors of outputs, and changes those of gradients."""

        def gravity(found: Deviation) -> tuple[bool, bool, float]:
            return found.is_grave and found.kind == "output", found.kind != "change", found.excess

        return max(self.off, key=gravity, default=None)

    @property
    def worst_output(self) -> Deviation | None:
        """The one with the largest error, whether that is allowed or not."""
        return max(self._told("output"), key=lambda found: found.error, default=None)

    @property
    def output_error(self) -> float | None:
        return self.worst_output.error if self.worst_output and self.finite_outputs else None

    @property
    def grad_error(self) -> float | None:
        """Of all gradients together. None if they are not finite, or if float32's are nothing but noise."""
        return next((found.error for found in self._told("gradients") if self.finite_gradients), None)

    def of_kind(self, kind: ResultKind) -> list[Deviation]:
        return [found for found in self.deviations if found.kind == kind]

    def deviation_like(self, other: Deviation) -> Deviation | None:
        """That of the same result as `other`."""
        return next((found for found in self.deviations if found.key == other.key), None)

    def _told(self, kind: ResultKind) -> list[Deviation]:
        """Those whose error says something."""
        return [found for found in self.of_kind(kind) if found.mismatch or not (found.is_noise and found.error)]


@dataclass(slots=True)
class Culprit:
    """The calls whose rounding broke the run `before`, or spoilt its worst result. `after` has them in float32.

    The fields tell how the search has ended. The first case that applies is the one that is reported:

    1. `site`: that line is to blame. It has no node, but asks `torch.finfo` for the limits of a half-precision dtype.
    2. `is_spread`: no few lines are to blame. Any `nodes` are those with the largest `share` of the error.
    3. `nodes` and `after`: these calls in float32 mend the run.
    4. `nodes` and `share`, with no `after`: they are named by their share of the error alone, and no run confirms it.
    5. No `nodes`: even all lines in float32 are no help.

    `is_unfinished`: the search did not fit in memory. Then 2, 4 and 5 say nothing of what float32 would mend.
    """

    nodes: tuple[str, ...]
    before: Trial
    after: Trial | None
    share: float | None = None
    is_spread: bool = False
    site: Site | None = None
    is_unfinished: bool = False


@dataclass(slots=True)
class Unscaled:
    """In float32, the gradient of `name` is off by `error` under this loss `scale`. The node is where that begins."""

    name: str
    error: float
    scale: float
    node_id: str | None


@dataclass(slots=True)
class WrongFake:
    """The fake kernel at `site` gives other `dtypes` than the custom op of an eager node did."""

    node_id: str
    dtypes: tuple[str, ...]
    site: Site | None


@dataclass(slots=True)
class SourcePatch:
    """A `diff` that mends a finding, and how the code ran with it, against float32.

    `advice` says what it does. `folder` is where to apply it, if the file is outside the working folder.
    `margin` is None where the fault does not depend on values. `also_mends`: the keys of other findings that go too.
    """

    diff: str
    advice: str
    trial: Trial
    folder: str | None = None
    margin: FixMargin | None = None
    also_mends: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Cure:
    """A `setting` that mends a finding, and how the code ran with it, against float32."""

    setting: Setting
    trial: Trial
    margin: FixMargin | None = None


@dataclass(slots=True)
class Diagnosis:
    """What running the code again has shown. The checks turn it into findings.

    - `mixed`: the code in mixed precision, unobserved, against `float32`. `compiled`: against `mixed`.
    - `trials`: runs with a finding's fix, against `float32`, by the id of the finding's first node.
    - `peaks`: by node id, the magnitudes beyond float16's range that the float32 run has there.
    - `differences`: the calls whose dtypes the compiler changes.
    - `backward_setting_helps`: `backward_pass_autocast = "off"` keeps a float32 backward in float32.
    - `checked`, `unchecked`: sentences on what was compared, and on what could not be run.
    - `incomplete`: sentences on the measurements that it set out to make, and could not.
    - `miscompilation`: found with the user's own backend.
    - `has_partial_reference`: some of the float32 run may have stayed in half precision, so it cannot clear precision.
    - `patches`, `cures`: by the check and the first node of their finding.
    """

    mixed: Trial | None = None
    float32: Trial | None = None
    compiled: Trial | None = None
    culprit: Culprit | None = None
    trials: dict[str, Trial] = field(default_factory=dict)
    peaks: dict[str, float] = field(default_factory=dict)
    differences: list[Difference] = field(default_factory=list)
    backward_setting_helps: bool = False
    unchecked: list[str] = field(default_factory=list)
    patches: dict[str, SourcePatch] = field(default_factory=dict)
    miscompilation: Miscompilation | None = None
    unscaled: Unscaled | None = None
    wrong_fakes: list[WrongFake] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    incomplete: list[str] = field(default_factory=list)
    has_partial_reference: bool = False
    cures: dict[str, Cure] = field(default_factory=dict)
