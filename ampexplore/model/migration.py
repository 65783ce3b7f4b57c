"""Turns the JSON of an older format into that of today's, before it is decoded."""

from __future__ import annotations

from typing import Any

from .thresholds import RUINED_OUTPUT, THRESHOLDS, Thresholds

Json = dict[str, Any]

_TIMES_TYPICAL = 6
_HARMS = {"outputs": "output", "gradients": "gradients", "rows": "row", "one gradient": "gradient", "changes": "change"}


def to_format_2(data: Any) -> None:
    """A `Trial` had a field for each kind of error, and no allowances. It gets the tolerances of its format for those.

    What is not as a release wrote it is left for the decoder to refuse.
    """
    recording = _object_in(data, "recording")
    diagnosis = _object_in(recording, "diagnosis")
    dtype = recording.get("coarsest") or _object_in(recording, "settings").get("dtype")
    limits = THRESHOLDS.get(str(dtype), THRESHOLDS["bfloat16"])
    culprit, patches = _object_in(diagnosis, "culprit"), _object_in(diagnosis, "patches")
    trials = [_object_in(diagnosis, name) for name in ("mixed", "float32", "compiled")]
    trials += [_object_in(diagnosis["trials"], key) for key in _object_in(diagnosis, "trials")]
    trials += [_object_in(patch, "trial") for patch in patches.values()]
    for trial in (*trials, _object_in(culprit, "after")):
        trial["deviations"] = _deviations(trial, limits)
    before, kind = _object_in(culprit, "before"), _HARMS.get(str(culprit.get("harm")))
    # The result that was searched for is the one that `Trial.worst` must give.
    before["deviations"] = [found for found in _deviations(before, limits) if kind in (None, found["kind"])]


def _deviations(trial: Json, limits: Thresholds) -> list[Json]:
    output = trial.get("output", "")
    errors = [
        ("output", output, trial.get("output_error"), limits.tolerance),
        ("row", output, trial.get("row_error"), RUINED_OUTPUT),
        ("gradients", "", trial.get("grad_error"), limits.grad_tolerance),
    ]
    errors += [
        ("change", name, error, limits.grad_tolerance) for name, error in _object_in(trial, "lost_changes").items()
    ]
    # One gradient was off if it stood out from the others, or was gravely so.
    typical = trial.get("typical_grad_error")
    least = max(limits.harmless, _TIMES_TYPICAL * typical if isinstance(typical, float) else 0.0)
    least = min(least, limits.grad_tolerance)
    errors += [("gradient", name, error, least) for name, error in _object_in(trial, "gradient_errors").items()]
    return [
        {"kind": kind, "name": name, "error": error, "allowed": allowed, "tolerance": max(allowed, limits.tolerance)}
        for kind, name, error, allowed in errors
        if error is not None
    ]


def _object_in(data: Any, key: str) -> Json:
    found = data.get(key) if isinstance(data, dict) else None
    return found if isinstance(found, dict) else {}
