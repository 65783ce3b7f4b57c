"""`ampexplore show` and `ampexplore compare`, which read saved captures and need no torch."""

from __future__ import annotations

import argparse
import glob
import os

from ..analysis import checks, ranks
from ..api.capture import compare, load
from ..api.outputs import write_report
from ..view import ranks as ranks_view
from ..view.flags import for_the_command
from ..view.text import fallback_lines
from . import json_output
from .console import CLEAN, FINDINGS, refusing, say, status_of, writable


def show_files(options: argparse.Namespace) -> int:
    paths = [path for word in options.files for path in _matches(word)]
    with refusing():
        destination = options.html and writable(options.html, "report.html", but_not=paths)
        runs = [load(path) for path in paths]
        merged = ranks.merge([run._captured.recording for run in runs])

    is_of_one_rank = len(merged.recordings) + len(merged.missing) == 1
    if is_of_one_rank:
        shown = runs[0]
        text = repr(shown)
    else:
        shown = next(run for run in runs if run._captured.recording.rank == merged.rank_to_look_at)
        recording = shown._captured.recording
        text = "\n".join([*fallback_lines(recording), ranks_view.summary(merged)])
        recording.notes[:0] = ranks_view.verdict(merged)

    is_complete = not any(map(checks.incomplete, merged.recordings.values()))
    if destination:
        with refusing((OSError,)):
            write_report(shown._captured, destination, source=not options.no_source, reword=for_the_command)
        say(f"wrote {destination}.")
    if options.json:
        origin = json_output.origin_fields(merged)
        print(json_output.of_capture(shown, merged.findings, is_complete, origin=origin, missing_ranks=merged.missing))
    else:
        print(for_the_command(text))
    return status_of([finding for finding, _ in merged.findings], is_complete)


def compare_files(options: argparse.Namespace) -> int:
    with refusing():
        destination = options.html and writable(options.html, "report.html", but_not=options.files)
        comparison = compare(*map(load, options.files))
        if destination:
            say(f"wrote {comparison.to_html(destination)}.")
    print(json_output.of_comparison(comparison) if options.json else comparison)
    return FINDINGS if comparison.verdict == "differs" else CLEAN


def _matches(word: str) -> list[str]:
    """Expand a pattern, since Windows' shells leave that to the program."""
    if os.path.exists(word):
        return [word]
    return sorted(glob.glob(os.path.expanduser(word))) or [word]
