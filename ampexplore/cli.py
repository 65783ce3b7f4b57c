"""The `ampexplore` command. Only `run` and `demo` import torch."""

from __future__ import annotations

import argparse
import dataclasses
import glob
import json
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

from . import progress
from ._version import __version__
from .analysis import fallback, ranks
from .api.capture import Capture, capture, compare, load
from .model.destination import check_destination
from .model.dtypes import parse_autocast_dtype
from .model.finding import Finding
from .model.recording import RULES
from .view import comparison as comparison_view
from .view import ranks as ranks_view
from .view.text import fallback_lines

CLEAN, FINDINGS, OWN_FAILURE, SCRIPT_FAILED, INTERRUPTED = 0, 1, 2, 3, 130

_STATUSES = (
    f"exit status: {CLEAN} no errors or warnings, {FINDINGS} findings, {OWN_FAILURE} ampexplore could not do its work, "
    f"{SCRIPT_FAILED} the script failed and no finding says why"
)


class _Refusal(Exception):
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
    if hasattr(sys.stdout, "reconfigure") and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(options.work(options))
    except _Refusal as refusal:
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

    usage = "%(prog)s SCRIPT [options] [-- the script's arguments]"
    add = command("run", _run, "record one training step of an unchanged script", usage=usage, epilog=_STATUSES)
    add("script", metavar="SCRIPT", help="a Python file")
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
    if destination:
        with _refusing(OSError):
            shown.to_html(destination, source=not options.no_source)
        _say(f"wrote {destination}.")
    if options.json:
        print(_json(shown, merged.findings, origin=_origin(merged), missing_ranks=merged.missing))
    else:
        print(text)
    return _status([finding for finding, _ in merged.findings])


def _compare(options: argparse.Namespace) -> int:
    with _refusing():
        destination = options.html and _destination(options.html, "report.html", but_not=options.files)
        comparison = compare(*map(load, options.files))
        if destination:
            _say(f"wrote {comparison.to_html(destination)}.")
    print(comparison_view.as_json(comparison._found) if options.json else comparison)
    return FINDINGS if comparison.verdict == "differs" else CLEAN


def _run(options: argparse.Namespace) -> int:
    script = os.path.expanduser(options.script)
    if not os.path.isfile(script) or script.endswith(".ipynb"):
        problem = "is not a Python script" if os.path.exists(script) else "does not exist"
        raise _Refusal(f"{script} {problem}. Write: ampexplore run train.py -- its arguments")
    with _refusing():
        report = _destination(options.html, "report.html", but_not=[script])
        saved = options.save and _destination(options.save, "capture.ampx", but_not=[script, report])
    for_ranks = saved or Path("ampexplore.ampx").absolute()
    written: list[Path] = []

    from .api.script import ScriptRun

    def write(run: Capture) -> None:
        recording, file, page = run._captured.recording, saved, report
        if recording.world_size > 1:
            file, page = (path.with_stem(f"{path.stem}.rank{recording.rank}") for path in (for_ranks, report))
        written[:] = [run.save(file)] if file else []  # First, as the page can take a while.
        with progress.sent_to(lambda _: None):  # The script's own output is in the terminal.
            written.append(run.to_html(page))
        if file:
            run.save(file)  # With the decompositions that the page worked out.
        if note := fallback.of(recording):  # Now, as the script may go on for days.
            _say(note)
        _say(f"wrote {' and '.join(map(str, written))}.")

    job = ScriptRun(script, options.step, options.rules, options.stop, write)
    with _stdout_to_stderr() if options.json else nullcontext():
        job.run(options.script_arguments)
    if job.own_failure:
        with _refusing(OSError):
            raise job.own_failure
    if (run := job.capture) is None:
        raise _Refusal(_never_reached(options.step, job.finder.ended))
    recording, findings = run._captured.recording, run.findings
    if options.json:
        failure = job.failure and f"{type(job.failure).__name__}: {job.failure}"
        ranked = [(finding, [recording.rank]) for finding in findings]
        print(_json(run, ranked, files=list(map(str, written)), script_failure=failure))
    elif recording.world_size == 1:
        print(f"\n{run}\n\nOpen {written[-1]} in a browser.")
    elif recording.rank == 0:
        _say(f"merge the ranks' files with: ampexplore show {for_ranks.with_stem(for_ranks.stem + '.rank*')}")
    if isinstance(job.failure, KeyboardInterrupt):
        return INTERRUPTED
    if job.failure:
        if not options.rules and any(words in str(job.failure) for words in ("compiled with CUDA", "NVIDIA driver")):
            _say("there is no GPU here. With --rules cuda, the script runs on the CPU under CUDA's rules.")
        is_explained = run.exception is not None and all(finding.check != "unrelated-exception" for finding in findings)
        return FINDINGS if is_explained and _status(findings) else SCRIPT_FAILED
    # torchrun answers any other status by killing the ranks that are still at work.
    return CLEAN if recording.world_size > 1 else _status(findings)


def _never_reached(step: int, seen: int) -> str:
    if seen:
        return f"nothing was recorded: the script ended after {seen:,} steps, before step {step:,}."
    return (
        "nothing was recorded: the script called no trainable module with gradients on. For inference, or for "
        "processes that the script starts itself, put `with ax.record()` around the code."
    )


def _status(findings: list[Finding]) -> int:
    return FINDINGS if any(finding.severity != "note" for finding in findings) else CLEAN


def _json(run: Capture, findings: list[tuple[Finding, list[int]]], **more: Any) -> str:
    """One line, so that the output of several ranks is JSON Lines."""
    listed = [dataclasses.asdict(one) | {"ranks": where} for one, where in findings]
    note = fallback.of(run._captured.recording)
    return json.dumps({"fallback": note, "findings": listed, "notes": run.notes(), **more})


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


def _say(words: str) -> None:
    print(f"ampexplore: {words}\n", end="", file=sys.stderr, flush=True)  # In one write: ranks share the stream.


@contextmanager
def _refusing(kinds: Any = (OSError, ValueError)) -> Iterator[None]:
    try:
        yield
    except kinds as mistake:
        raise _Refusal(str(mistake)) from None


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
