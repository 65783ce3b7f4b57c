"""The `ampexplore` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from . import __version__
from .model.dtypes import parse_autocast_dtype
from .model.recording import RULES
from .view.report import check_destination


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ampexplore", description="See the dtype of every op under autocast.")
    parser.add_argument("--version", action="version", version=f"ampexplore {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "capture a small built-in transformer, print the summary and write a report"
    demo = commands.add_parser("demo", help=about, description=about)
    demo.add_argument("--html", metavar="PATH", default="ampexplore-demo.html", help="default: %(default)s")
    demo.add_argument("--dtype", default="float16", help="float16 or bfloat16 (default: %(default)s)")
    demo.add_argument("--rules", choices=RULES, default="cuda", help="whose cast lists apply (default: %(default)s)")
    options = parser.parse_args(arguments)
    try:
        destination, dtype = check_destination(options.html), parse_autocast_dtype(options.dtype)
    except (OSError, ValueError) as mistake:
        parser.error(str(mistake))

    from . import demo_model
    from ._capture import capture

    run = capture(*demo_model.build(), dtype=dtype, rules=options.rules)
    run.to_html(destination, run.stages)
    print(f"{run}\n\nOpen {destination} in a browser.")
    return 0
