"""The `ampexplore` command. Only `run` and `demo` import torch."""

from __future__ import annotations

import argparse
import dataclasses
import glob
import json
import math
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import progress
from ._version import __version__
from .analysis import checks, fallback, ranks
from .api.capture import Capture, capture, compare, load
from .api.plan import Plan, parse_formats
from .api.repair import Repair
from .errors import StaleCapture
from .model.destination import check_destination
from .model.dtypes import parse_autocast_dtype
from .model.finding import Finding
from .model.recording import RULES
from .view import comparison as comparison_view
from .view import ranks as ranks_view
from .view.display import wrapped
from .view.findings import text_lines
from .view.flags import for_the_command
from .view.text import fallback_lines

if TYPE_CHECKING:
    from .api.script import Job, WatchedRun

CLEAN, FINDINGS, OWN_FAILURE, SCRIPT_FAILED, INTERRUPTED = 0, 1, 2, 3, 130

_STATUSES = (
    f"exit status: {CLEAN} no errors or warnings, {FINDINGS} findings, {OWN_FAILURE} ampexplore could not do all its "
    f"work, {SCRIPT_FAILED} the script failed and no finding says why"
)


class _UsageError(Exception):
    """A mistake that one sentence explains."""


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    end = words.index("--") if words[:1] == ["run"] and "--" in words else len(words)
    parser = _parser()
    options, unknown = parser.parse_known_args(words[:end])
    if unknown:
        hint = ". The script's own arguments go after --" * (options.work is _run)
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    options.script_arguments = words[end + 1 :]
    if hasattr(sys.stdout, "reconfigure") and (sys.stdout.errors == "strict" or sys.stdout.encoding != "utf-8"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(options.work(options))
    except _UsageError as refusal:
        _say(str(refusal))
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception:  # Python's own status for this would be that of findings.
        traceback.print_exc()
        _say("this is a fault in ampexplore, not in your code.")
    return OWN_FAILURE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ampexplore", description="See the dtype of every op under autocast.")
    parser.add_argument("--version", action="version", version=f"ampexplore {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, work: Any, about: str, **more: Any) -> Any:
        own = commands.add_parser(name, help=about, description=about, allow_abbrev=False, **more)
        own.set_defaults(work=work)
        return own.add_argument

    usage = "%(prog)s (SCRIPT | -m MODULE) [options] [-- the script's arguments]"
    add = command(
        "run", _run, "record, diagnose or watch the steps of an unchanged script", usage=usage, epilog=_STATUSES
    )
    add("script", metavar="SCRIPT", nargs="?", help="a Python file")
    add("-m", dest="module", metavar="MODULE", help="run a module, as python -m does")
    add("--diagnose", action="store_true", help="run the step again, to find the cause of a fault and try a fix")
    add("--repair", action="store_true", help="diagnose, and find the fewest calls to keep in float32")
    add("--watch", action="store_true", help="diagnose the first step that goes non-finite, whenever it comes")
    add("--spike", metavar="X", type=_spike, help="with --watch: or whose loss or gradient norm is X times its median")
    add("--plan", metavar="FORMATS", type=_formats, help="plan cheap formats for the step, such as nvfp4,fp8")
    add("--tolerance", metavar="X", type=_tolerance, help="for --plan: the largest relative error of the outputs")
    add("--inference", action="store_true", help="the steps are the calls of a model without gradients")
    add("--step", metavar="N", type=_step, default=1, help="which optimizer step; the first is 1 (default: 1)")
    add("--stop", action="store_true", help="end the script after that step")
    add("--rules", choices=RULES, type=str.lower, help="whose cast lists apply; cuda also runs GPU code on a CPU")
    add("--html", metavar="PATH", default="ampexplore-report.html", help="the report (default: %(default)s)")
    add("--save", metavar="PATH", help="also save the capture (default under torchrun: ampexplore.rankN.ampx)")
    add("--json", action="store_true", help="print the findings as JSON; the script's output goes to stderr")

    add = command("show", _show, "summarise a saved capture, or merge those of a job's ranks", epilog=_STATUSES)
    add("files", metavar="FILE", nargs="+", help="one file, or one for each rank")
    add("--html", metavar="PATH", help="write the report; of several ranks, that of the one at fault")
    add("--no-source", action="store_true", help="leave source lines and paths out of the report")
    add("--json", action="store_true", help="print the findings as JSON")

    about = "say whether the values of two saved captures differ by more than rounding, and where"
    add = command("compare", _compare, about, epilog=f"exit status: {CLEAN} they agree, {FINDINGS} they differ")
    add("files", metavar="FILE", nargs=2, help="saved with run.save(path, sketches=True)")
    page = "ampexplore-comparison.html"
    add("--html", metavar="PATH", nargs="?", const=page, help=f"write a report (without a path: {page})")
    add("--json", action="store_true", help="print the verdict as JSON")

    add = command("demo", _demo, "capture a small built-in transformer, print the summary and write a report")
    add("--html", metavar="PATH", default="ampexplore-demo.html", help="default: %(default)s")
    add("--dtype", default="float16", help="float16 or bfloat16 (default: %(default)s)")
    add("--rules", choices=RULES, type=str.lower, default="cuda", help="whose cast lists apply (default: %(default)s)")
    return parser


def _step(text: str) -> int:
    try:
        step = int(text)
    except ValueError:
        step = 0
    if step < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a step. Give a whole number; the first step is 1")
    return step


def _spike(text: str) -> float:
    with suppress(ValueError):
        if 1 < (factor := float(text.lower().removesuffix("x"))) < math.inf:
            return factor
    raise argparse.ArgumentTypeError(f"{text!r} is no factor. Give a number above 1, such as 10")


def _formats(text: str) -> list[str]:
    try:
        return parse_formats(text)
    except ValueError as mistake:
        raise argparse.ArgumentTypeError(str(mistake)) from None


def _tolerance(text: str) -> float:
    with suppress(ValueError):
        if 0 < (bound := float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)) < math.inf:
            return bound
    raise argparse.ArgumentTypeError(f"{text!r} is no tolerance. Give a positive number, such as 0.05")


def _demo(options: argparse.Namespace) -> int:
    with _refusing():
        destination, dtype = check_destination(options.html), parse_autocast_dtype(options.dtype)

    from . import demo_model

    run = capture(*demo_model.build(), dtype=dtype, rules=options.rules)
    run.to_html(destination, ["eager", "dynamo", "aot_forward", "aot_backward", "aot_inference"])
    print(f"{run}\n\nOpen {destination} in a browser.")
    return CLEAN


def _show(options: argparse.Namespace) -> int:
    # Windows' shells leave patterns to the program.
    paths = [path for word in options.files for path in _matches(word)]
    with _refusing():
        destination = options.html and _destination(options.html, "report.html", but_not=paths)
        runs = [load(path) for path in paths]
        merged = ranks.merge([run._captured.recording for run in runs])
    if len(merged.recordings) + len(merged.missing) == 1:
        shown, text = runs[0], repr(runs[0])
    else:
        shown = next(run for run in runs if run._captured.recording.rank == merged.rank_to_look_at)
        recording = shown._captured.recording
        text = "\n".join([*fallback_lines(recording), ranks_view.summary(merged)])
        recording.notes[:0] = ranks_view.verdict(merged)
    is_complete = not any(map(checks.incomplete, merged.recordings.values()))
    if destination:
        with _refusing(OSError):
            shown.to_html(destination, source=not options.no_source)
        _say(f"wrote {destination}.")
    if options.json:
        print(_json(shown, merged.findings, is_complete, origin=_origin(merged), missing_ranks=merged.missing))
    else:
        print(for_the_command(text))
    return _status([finding for finding, _ in merged.findings], is_complete)


def _compare(options: argparse.Namespace) -> int:
    with _refusing():
        destination = options.html and _destination(options.html, "report.html", but_not=options.files)
        comparison = compare(*map(load, options.files))
        if destination:
            _say(f"wrote {comparison.to_html(destination)}.")
    print(comparison_view.as_json(comparison._found) if options.json else comparison)
    return FINDINGS if comparison.verdict == "differs" else CLEAN


class _CommandOutlet:
    """Examines and writes the step of `run`, as the options ask."""

    def __init__(self, options: argparse.Namespace, script: str) -> None:
        self._options = options
        self.diagnoses = options.diagnose or options.repair or options.watch
        with _refusing():
            self._report = _destination(options.html, "report.html", but_not=[script])
            self._saved = options.save and _destination(options.save, "capture.ampx", but_not=[script, self._report])
        self.for_ranks = self._saved or Path("ampexplore.ampx").absolute()
        self.written: list[Path] = []
        self.repairs: list[Repair] = []
        self.plans: list[Plan] = []

    def say(self, words: str) -> None:
        _say(words)

    def save(self, run: Capture) -> None:
        file, _ = self._paths(run)
        self.written = [run.save(file)] if file else []

    def examine(self, run: Capture) -> None:
        recording = run._captured.recording
        if self.diagnoses and recording.diagnosis is None:
            _say(f"diagnosing {recording.title}.")
            self.repairs = _examine(run, self._options.repair)
        if self._options.plan and not self.plans:
            self.plans = _plan(run, self._options)

    def write(self, run: Capture) -> None:
        recording, (file, page) = run._captured.recording, self._paths(run)
        with progress.shown("Writing the report"):
            page = run.to_html(page)
        self.written = [run.save(file), page] if file else [page]  # With the decompositions that the page worked out.
        if note := fallback.of(recording):  # Now, as the script may go on for days.
            _say(note)
        is_urgent = self.diagnoses and (self._options.watch or recording.world_size > 1)
        if is_urgent and (alarms := text_lines(recording)):
            _say("\n".join([recording.title, *alarms, *map(_repair_as_text, self.repairs)]))
        _say(f"wrote {' and '.join(map(str, self.written))}.")

    def _paths(self, run: Capture) -> tuple[Path | None, Path]:
        recording = run._captured.recording
        if recording.world_size == 1:
            return self._saved, self._report
        file, page = (path.with_stem(f"{path.stem}.rank{recording.rank}") for path in (self.for_ranks, self._report))
        return file, page


def _run(options: argparse.Namespace) -> int:
    script = _checked_script(options)
    outlet = _CommandOutlet(options, script)

    from .api.script import ScriptOptions, ScriptRun, WatchedRun
    from .runtime.internals import command

    step, is_module, replays = options.step, bool(options.module), outlet.diagnoses or bool(options.plan)
    request = ScriptOptions(
        script, is_module, step, options.rules, options.stop, replays, options.inference, options.spike
    )
    job = (WatchedRun if options.watch else ScriptRun)(request, outlet)
    with command.running(), _stdout_to_stderr() if options.json else nullcontext():
        job.run(options.script_arguments)
    if job.own_failure:
        with _refusing(OSError):
            raise job.own_failure
    if (run := job.capture) is None:
        if isinstance(job, WatchedRun):
            return _end_of_watching(job, options)
        raise _UsageError(_never_reached(step, job.finder.ended or job.finder.served))
    recording, findings = run._captured.recording, run.findings
    is_complete = job.is_complete and not checks.incomplete(recording)
    _print_step(job, run, outlet, options)
    status = FINDINGS if isinstance(job, WatchedRun) and job.went_nonfinite else _status(findings, is_complete)
    if isinstance(job.failure, KeyboardInterrupt):
        return INTERRUPTED
    if job.failure:
        if not options.rules and any(words in str(job.failure) for words in ("compiled with CUDA", "NVIDIA driver")):
            _say("there is no GPU here. With --rules cuda, the script runs on the CPU under CUDA's rules.")
        has_cause = run.exception is not None and all(finding.check != "unrelated-exception" for finding in findings)
        has_stopped_at_fault = isinstance(job, WatchedRun) and job.has_stopped_at_fault
        return FINDINGS if (has_cause or has_stopped_at_fault) and status == FINDINGS else SCRIPT_FAILED
    # torchrun answers any other status by killing the ranks that are still at work.
    return CLEAN if job.has_launcher else status


def _print_step(job: Job, run: Capture, outlet: _CommandOutlet, options: argparse.Namespace) -> None:
    recording, findings = run._captured.recording, run.findings
    if options.json:
        failure = job.failure and f"{type(job.failure).__name__}: {job.failure}"
        ranked = [(finding, [recording.rank]) for finding in findings]
        more: dict[str, Any] = {"step": job.step, "repair": next(map(_repair_as_json, outlet.repairs), None)}
        more |= {"plan": next(map(_plan_as_json, outlet.plans), None), "files": list(map(str, outlet.written))}
        is_complete = job.is_complete and not checks.incomplete(recording)
        _print_line(_json(run, ranked, is_complete, script_failure=failure, **more))
    elif not job.has_launcher:
        verdict = [] if _status(findings) else [findings]
        said = [] if options.watch and not verdict else [run, *verdict, *map(_repair_as_text, outlet.repairs)]
        if recording.diagnosis and not verdict:
            said += [wrapped(f"Not checked: {sentence}") for sentence in recording.diagnosis.incomplete]
        said += [f"{plan}\n\n{plan.code}" for plan in outlet.plans]
        print("", *map(for_the_command, map(str, said)), f"Open {outlet.written[-1]} in a browser.", sep="\n\n")
    elif recording.rank == 0 and not options.watch:
        pattern = outlet.for_ranks.with_stem(outlet.for_ranks.stem + ".rank*")
        _say(f"merge the ranks' files with: ampexplore show {pattern}")


def _checked_script(options: argparse.Namespace) -> str:
    if (options.script is None) == (options.module is None):
        raise _UsageError("give a script or -m MODULE, as in: ampexplore run train.py -- its arguments")
    if options.watch and options.step != 1:
        raise _UsageError("--watch finds the step by itself, so leave out --step.")
    if options.spike and (options.inference or not options.watch):
        raise _UsageError("--spike needs --watch, and a loss, which --inference has not.")
    if (options.plan is None) != (options.tolerance is None):
        raise _UsageError("--plan and --tolerance go together, as in --plan nvfp4,fp8 --tolerance 0.05")
    if options.plan and options.watch:
        raise _UsageError("--plan needs a healthy step, and --watch looks for a bad one. Give --step in its place.")
    if options.module:
        return str(options.module)
    script = os.path.expanduser(options.script)
    if not os.path.isfile(script) or script.endswith(".ipynb"):
        problem = "is not a Python script" if os.path.exists(script) else "does not exist"
        raise _UsageError(f"{script} {problem}. Write: ampexplore run train.py -- its arguments")
    return script


def _examine(run: Capture, repairs: bool) -> list[Repair]:
    run.diagnose()
    try:
        return [run.repair()] if repairs and run._captured.program else []
    except StaleCapture as refusal:
        run._captured.recording.notes.append(f"There is no repair. {refusal}")
        return []


def _plan(run: Capture, options: argparse.Namespace) -> list[Plan]:
    try:
        return [run.plan(options.plan, options.tolerance)]
    except (RuntimeError, ValueError) as refusal:
        run._captured.recording.notes.append(f"There is no plan. {refusal}")
        return []


def _plan_as_json(plan: Plan) -> dict[str, Any]:
    errors = {name: _number(getattr(plan, name)) for name in ("rel_error", "grad_error")}
    return {name: getattr(plan, name) for name in ("ok", "complete", "formats", "flop_share", "code", "notes")} | errors


def _number(error: float | None) -> float | str | None:
    return error if math.isfinite(error or 0) else str(error)


def _repair_as_text(repair: Repair) -> str:
    """The command's user has no `Repair` to ask for its code."""
    return repair._for_terminal


def _repair_as_json(repair: Repair) -> dict[str, Any]:
    error = _number(repair.rel_error)
    sites = [site._asdict() for site in repair.sites]
    return {"ok": repair.ok, "sites": sites, "code": repair.code, "patch": repair.patch, "rel_error": error}


def _end_of_watching(job: WatchedRun, options: argparse.Namespace) -> int:
    """Where it has no capture to show."""
    said, fault = job.verdict(), job.monitor.fault
    if not said and not job.failure:
        raise _UsageError(
            "nothing was watched: the script took no training step. To watch a model serve, add --inference."
        )
    said = said or "The script failed before its first step."
    failure = job.failure and f"{type(job.failure).__name__}: {job.failure}"
    empty: dict[str, Any] = {"fallback": None, "findings": [], "files": [], "repair": None, "plan": None}
    told = {"complete": job.is_complete, "notes": [said], "script_failure": failure, "step": job.step}
    _print_line(json.dumps(empty | told) if options.json else wrapped(said))
    if isinstance(job.failure, KeyboardInterrupt):
        return INTERRUPTED
    if job.failure:
        return SCRIPT_FAILED
    if job.has_launcher:
        return CLEAN
    return FINDINGS if fault else _status([], job.is_complete)


def _never_reached(step: int, seen: int) -> str:
    if seen:
        return f"nothing was recorded: the script ended after {seen:,} steps, before step {step:,}."
    return (
        "nothing was recorded: the script called no module that has weights. For plain functions, or for "
        "processes that the script starts itself, put `with ax.record()` around the code."
    )


def _status(findings: list[Finding], is_complete: bool = True) -> int:
    if any(finding.severity != "note" for finding in findings):
        return FINDINGS
    return CLEAN if is_complete else OWN_FAILURE


def _json(run: Capture, findings: list[tuple[Finding, list[int]]], is_complete: bool, **more: Any) -> str:
    """One line, so that the output of several ranks is JSON Lines."""
    listed = [
        dataclasses.asdict(one)
        | {"message": for_the_command(one.message), "fix": for_the_command(one.fix), "ranks": where}
        for one, where in findings
    ]
    recording = run._captured.recording
    note, notes = fallback.of(recording), list(map(for_the_command, [*run.notes(), *checks.incomplete(recording)]))
    return json.dumps({"fallback": note, "findings": listed, "complete": is_complete, "notes": notes, **more})


def _origin(merged: ranks.Merged) -> dict[str, Any] | None:
    if not merged.origins or merged.origins[0].inherited:
        return None
    rank, node = merged.origins[0][:2]
    call, (file, line) = node.call, node.call.site or (None, None)
    place = {"module": call.module, "phase": call.phase, "file": file, "line": line}
    return {"rank": rank, "id": node.id, "op": node.op, "call": call.name, **place}


def _matches(word: str) -> list[str]:
    return [word] if os.path.exists(word) else sorted(glob.glob(os.path.expanduser(word))) or [word]


def _destination(path: str, example: str, but_not: Sequence[str | Path]) -> Path:
    """Absolute, since a script may change the directory."""
    destination = check_destination(path, example).absolute()
    if any(destination.resolve() == Path(other).resolve() for other in but_not):
        raise ValueError(f"Writing {path} would overwrite a file that this command needs. Give another name.")
    if not os.access(destination if destination.exists() else destination.parent, os.W_OK):
        raise PermissionError(f"Cannot write {path}: permission denied.")
    return destination


def _print_line(text: str) -> None:
    print(f"{text}\n", end="", flush=True)  # In one write: ranks share the stream.


def _say(words: str) -> None:
    print(
        f"ampexplore: {for_the_command(words)}\n", end="", file=sys.stderr, flush=True
    )  # In one write: ranks share the stream.


@contextmanager
def _refusing(kinds: Any = (OSError, ValueError)) -> Iterator[None]:
    try:
        yield
    except kinds as mistake:
        raise _UsageError(str(mistake)) from None


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """At the level of the process too, for C libraries and child processes."""
    sys.stdout.flush()
    original = os.dup(1)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
