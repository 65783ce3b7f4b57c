"""The `ampexplore` command: reads its words, and hands them to a subcommand. Only `run` and `demo` import torch."""

from __future__ import annotations

import argparse
import math
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .._version import __version__
from ..api.capture import capture
from ..api.plan import parse_formats
from ..model.destination import check_destination
from ..model.dtypes import parse_autocast_dtype
from ..model.recording import RULES
from .console import CLEAN, FINDINGS, INTERRUPTED, OWN_FAILURE, SCRIPT_FAILED, UsageError, refusing, say
from .run import run_script
from .saved import compare_files, show_files

_STATUSES = (
    f"exit status: {CLEAN} no errors or warnings, {FINDINGS} findings, {OWN_FAILURE} ampexplore could not do all its "
    f"work, {SCRIPT_FAILED} the script failed and no finding says why"
)


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    end = words.index("--") if words[:1] == ["run"] and "--" in words else len(words)
    parser = _parser()
    options, unknown = parser.parse_known_args(words[:end])
    if unknown:
        hint = ". The script's own arguments go after --" if options.command == "run" else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    options.script_arguments = words[end + 1 :]
    if hasattr(sys.stdout, "reconfigure") and (sys.stdout.errors == "strict" or sys.stdout.encoding != "utf-8"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(options.work(options))
    except UsageError as refusal:
        say(str(refusal))
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception:  # Python's own status for this would be that of findings.
        traceback.print_exc()
        say("this is a fault in ampexplore, not in your code.")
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
        "run", run_script, "record, diagnose or watch the steps of an unchanged script", usage=usage, epilog=_STATUSES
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

    add = command("show", show_files, "summarise a saved capture, or merge those of a job's ranks", epilog=_STATUSES)
    add("files", metavar="FILE", nargs="+", help="one file, or one for each rank")
    add("--html", metavar="PATH", help="write the report; of several ranks, that of the one at fault")
    add("--no-source", action="store_true", help="leave source lines and paths out of the report")
    add("--json", action="store_true", help="print the findings as JSON")

    about = "say whether the values of two saved captures differ by more than rounding, and where"
    add = command("compare", compare_files, about, epilog=f"exit status: {CLEAN} they agree, {FINDINGS} they differ")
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
        factor = float(text.lower().removesuffix("x"))
        if 1 < factor < math.inf:
            return factor
    raise argparse.ArgumentTypeError(f"{text!r} is no factor. Give a number above 1, such as 10")


def _formats(text: str) -> list[str]:
    try:
        return parse_formats(text)
    except ValueError as mistake:
        raise argparse.ArgumentTypeError(str(mistake)) from None


def _tolerance(text: str) -> float:
    with suppress(ValueError):
        bound = float(text.removesuffix("%"))
        if text.endswith("%"):
            bound /= 100
        if 0 < bound < math.inf:
            return bound
    raise argparse.ArgumentTypeError(f"{text!r} is no tolerance. Give a positive number, such as 0.05")


def _demo(options: argparse.Namespace) -> int:
    with refusing():
        destination = check_destination(options.html)
        dtype = parse_autocast_dtype(options.dtype)

    from .. import demo_model

    run = capture(*demo_model.build(), dtype=dtype, rules=options.rules)
    run.to_html(destination, ["eager", "dynamo", "aot_forward", "aot_backward", "aot_inference"])
    print(f"{run}\n\nOpen {destination} in a browser.")
    return CLEAN
