"""What a diagnosis says."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from .diff import Difference
from .graph import Failure, Phase, Site
from .margin import FixMargin
from .miscompilation import Miscompilation

Severity = Literal["error", "warning", "note"]
SEVERITIES = ("error", "warning", "note")  # The gravest first.
Harm = Literal["outputs", "gradients", "breakage", "rows", "one gradient", "changes"]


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
    """How one more run of the code ended.

    The errors are relative L2 distances from the run that it is compared with, where both are finite.
    `output` names the worst output, and `bulk_error` is its error without its few worst rows.
    `dtypes` are those of the outputs, by name. `row_error` is that of an output's worst row, if it stands out.
    `gradient_errors` has each gradient that is more than 1% off and is not mere rounding noise in the reference.
    `typical_grad_error` is the median error of all but the worst. `lost_changes` has the weights and buffers that
    changed by less than half as much, with the share.
    """

    failure: Failure | None = None
    finite_outputs: bool = True
    finite_gradients: bool = True
    output_error: float | None = None
    bulk_error: float | None = None
    grad_error: float | None = None
    output: str = ""
    dtypes: dict[str, str] = field(default_factory=dict)
    row_error: float | None = None
    gradient_errors: dict[str, float] = field(default_factory=dict)
    typical_grad_error: float | None = None
    lost_changes: dict[str, float] = field(default_factory=dict)

    @property
    def sound(self) -> bool:
        return self.failure is None and self.finite_outputs and self.finite_gradients


@dataclass(slots=True)
class Culprit:
    """The calls whose rounding did some harm, with the runs `before` and `after` they were kept in float32.

    It has no nodes if no few lines are to blame. Calls that cannot be kept in float32 have a `share` of the error.
    If the harm `is_spread` over many lines, the nodes are those with the largest share.
    """

    nodes: tuple[str, ...]
    harm: Harm
    before: Trial
    after: Trial | None
    share: float | None = None
    is_spread: bool = False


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
class Diagnosis:
    """What running the code again has shown. The checks turn it into findings.

    - `mixed`: the code as it is, unobserved, against `float32`. `compiled`: against `mixed`.
    - `trials`: runs with a finding's fix, against `float32`, by the id of the finding's first node.
    - `peaks`: by node id, the magnitudes beyond float16's range that the float32 run has there.
    - `differences`: the calls whose dtypes the compiler changes.
    - `backward_setting_helps`: `backward_pass_autocast = "off"` keeps a float32 backward in float32.
    - `checked`, `unchecked`: sentences on what was compared, and on what could not be run.
    - `incomplete`: sentences on the measurements that it set out to make, and could not.
    - `miscompilation`: found with the user's own backend.
    - `has_partial_reference`: some of the float32 run may have stayed in half precision, so it cannot clear precision.
    - `patches`: by the check and the first node of their finding.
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
