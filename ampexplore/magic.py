"""`%ampgraph`."""

from __future__ import annotations

import argparse
import ast
import html
import re
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_magic, magics_class, needs_local_scope, no_var_expand
from IPython.display import display

from ._capture import Capture, capture
from .model.dtypes import parse_autocast_dtype
from .model.recording import MODES, RULES
from .trace.expression import split_expression
from .view.report import check_destination

_WORD = re.compile(r"""\s*((?:"[^"]*"|'[^']*'|[^\s"'])+)""")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"%ampgraph: {message}. See %ampgraph --help.")


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="%ampgraph",
        usage="%%ampgraph [flags] EXPRESSION",
        description="Run a call, or any expression, under autocast and show the dtype of every op.",
        epilog="A call's arguments are evaluated once. Example: %%ampgraph --dtype fp16 --out run model(**batch)",
        add_help=False,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--dtype", help="autocast's dtype: bf16 or fp16 (default: that of the rules' device)")
    add("--mode", choices=MODES, default="train", help="train runs backward too (default: train)")
    add(
        "--rules",
        choices=RULES,
        type=str.lower,
        help="whose cast lists apply (default: the inputs' device's)",
    )
    add("--loss", metavar="NAME", help="a function from the output to a scalar")
    add("--loss-scale", metavar="X", default="1", help="a number, or the name of a GradScaler")
    add("--no-autocast", action="store_true", help="open no autocast region: the code opens its own")
    add("--backward-in-autocast", action="store_true", help="call backward inside the autocast region")
    add("--out", metavar="NAME", help="keep the capture in this variable")
    add("--html", metavar="PATH", help="also write a one-file report")
    add(
        "--static",
        action="store_true",
        help="capture the compiled stages now, for an output that needs no kernel",
    )
    add("-h", "--help", action="store_true", help="show this help")
    return parser


_PARSER = _make_parser()
_TAKE_VALUE = {flag for action in _PARSER._actions if action.nargs != 0 for flag in action.option_strings}


def _split_flags(line: str) -> tuple[list[str], str]:
    """Flags come first. The rest is Python, and must not be split as a shell would split it."""
    words: list[str] = []
    at = 0
    while match := _WORD.match(line, at):
        word, is_value = match.group(1), bool(words) and words[-1] in _TAKE_VALUE
        if word == "--":
            return words, line[match.end() :].strip()
        if not is_value and not word.startswith("--") and line[at:].strip() != "-h":
            break
        words.append(re.sub(r"""(["'])(.*?)\1""", r"\2", word))
        at = match.end()
    return words, line[at:].strip()


def _check_syntax(source: str) -> None:
    if any(word.partition("=")[0] in _PARSER._option_string_actions for word in source.split() if word != "-h"):
        _PARSER.error("flags go before the expression")
    try:
        ast.parse(source, mode="eval")
    except SyntaxError as error:
        _PARSER.error(f"{source!r} is not a Python expression ({error.msg})")


@magics_class
class AmpMagics(Magics):
    @no_var_expand
    @needs_local_scope
    @line_magic
    def ampgraph(self, line: str, local_ns: dict[str, Any] | None = None) -> None:
        assert self.shell
        words, source = _split_flags(line)
        flags = _PARSER.parse_args(words)
        if flags.help:
            print(_PARSER.format_help())
            return
        if not source:
            _PARSER.error("give a call or an expression after the flags, as in %ampgraph model(x)")
        if flags.out and not flags.out.isidentifier():
            _PARSER.error(f"--out needs a variable's name, not {flags.out!r}")
        _check_syntax(source)
        namespace = self.shell.user_ns | (local_ns or {})
        try:
            destination = flags.html and check_destination(flags.html)
            if flags.dtype:
                parse_autocast_dtype(flags.dtype)
        except (OSError, ValueError) as mistake:
            raise UsageError(f"%ampgraph: {mistake}") from None
        expression = split_expression(source, namespace)
        run = capture(
            expression.fn,
            expression.args,
            expression.kwargs,
            dtype=flags.dtype,
            mode=flags.mode,
            rules=flags.rules,
            loss=eval(flags.loss, namespace) if flags.loss else None,
            loss_scale=eval(flags.loss_scale, namespace),
            autocast=not flags.no_autocast,
            backward_in_autocast=flags.backward_in_autocast,
        )
        run._recording.title = expression.title or run._recording.title
        run._recording.notes += expression.notes
        if flags.out:
            self.shell.user_ns[flags.out] = run
        if destination:
            print(f"Wrote {run.to_html(destination)}")
        if flags.static:
            display({"text/html": _static_html(run), "text/plain": repr(run)}, raw=True)
        else:
            display(run)

    ampgraph.__doc__ = _PARSER.format_help()


def _static_html(run: Capture) -> str:
    """A frame survives when a trusted notebook is opened again, and the summary even when it is not."""
    frame = 'sandbox="allow-scripts" title="ampexplore" style="width:100%;height:720px;border:1px solid #dcdfe4"'
    return (
        f'<div><iframe {frame} srcdoc="{html.escape(run._page(None))}"></iframe>'
        f"<details><summary>Summary</summary><pre>{html.escape(repr(run))}</pre></details></div>"
    )
