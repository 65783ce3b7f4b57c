"""`%ampgraph` and `%%ampgraph`."""

from __future__ import annotations

import argparse
import ast
import keyword
import re
import sys
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, needs_local_scope, no_var_expand
from IPython.display import display

from .analysis.checks import import_hint
from .api.capture import Capture, capture
from .api.outputs import static_output
from .api.record import record
from .model.destination import check_destination
from .model.dtypes import parse_autocast_dtype
from .model.recording import MODES, RULES
from .trace.internals.frames import outward
from .trace.program.expression import split_expression

_WORD = re.compile(r"""\s*((?:"[^"]*"|'[^']*'|[^\s"'])+)""")
_FOR_CELLS = ("--rules", "--out", "--html", "--static")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"%ampgraph: {message}. See %ampgraph --help.")


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="%ampgraph",
        usage="%%ampgraph [flags] EXPRESSION\n       %%%%ampgraph [--rules R] [--out NAME] [--html PATH] [--static]",
        description="Run a call, or any expression, under autocast and show the dtype of every op. "
        "With two percent signs, record the whole cell as it is; its effects stand.",
        epilog="A call's arguments are evaluated once. Example: %%ampgraph --dtype fp16 --out run model(**batch)",
        add_help=False,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--dtype", help="autocast's dtype: bf16 or fp16 (default: that of the rules' device)")
    add("--mode", choices=MODES, type=str.lower, default="train", help="train runs backward too (default: train)")
    add("--rules", choices=RULES, type=str.lower, help="whose cast lists apply (default: the inputs' device's)")
    add("--loss", metavar="NAME", help="a function from the output to a scalar")
    add("--loss-scale", metavar="X", default="1", help="a number, or the name of a GradScaler")
    add("--no-autocast", action="store_true", help="open no autocast region: the code opens its own")
    add("--backward-in-autocast", action="store_true", help="call backward inside the autocast region")
    add("--fake", action="store_true", help="shapes and dtypes only: no kernel runs")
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


def _check_flags(flags: argparse.Namespace) -> None:
    if flags.out is not None and (not flags.out.isidentifier() or keyword.iskeyword(flags.out)):
        _PARSER.error(f"--out needs a variable's name, not {flags.out!r}")
    try:
        if flags.html is not None:
            flags.html = check_destination(flags.html).absolute()
        if flags.dtype is not None:
            parse_autocast_dtype(flags.dtype)
    except (OSError, ValueError) as mistake:
        raise UsageError(f"%ampgraph: {mistake}") from None


def _check_cell_flags(words: list[str], source: str) -> None:
    if source and not source.startswith("#"):
        _PARSER.error(f"%%ampgraph takes only flags on its line. Put {source!r} on the next one")
    for flag in (word.partition("=")[0] for word in words):
        if flag in _PARSER._option_string_actions and flag not in _FOR_CELLS:
            _PARSER.error(
                f"%%ampgraph records the cell as it is, with its own autocast regions and backward, so {flag} does "
                f"not apply. It takes {', '.join(_FOR_CELLS)}"
            )


def _check_syntax(source: str) -> None:
    if any(word.partition("=")[0] in _PARSER._option_string_actions for word in source.split() if word != "-h"):
        _PARSER.error("flags go before the expression")
    try:
        ast.parse(source, mode="eval")
    except SyntaxError as error:
        _PARSER.error(f"{source!r} is not a Python expression ({error.msg})")


@magics_class
class AmpMagics(Magics):
    shell: Any

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def ampgraph(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> None:
        words, source = _split_flags(line)
        flags = _PARSER.parse_args(words)
        if flags.help:
            print(_PARSER.format_help())
            return
        _check_flags(flags)
        try:
            if cell is None:
                self._capture_line(flags, source, local_ns or {})
            else:
                _check_cell_flags(words, source)
                self._record_cell(flags, cell, local_ns)
        except NameError as error:
            if hint := import_hint(str(error)):
                print(hint, file=sys.stderr)
            raise

    ampgraph.__doc__ = _PARSER.format_help()

    def _capture_line(self, flags: argparse.Namespace, source: str, local_ns: dict[str, Any]) -> None:
        if not source:
            _PARSER.error("give a call or an expression after the flags, as in %ampgraph model(x)")
        _check_syntax(source)
        namespace = self.shell.user_ns | local_ns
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
            fake=flags.fake,
        )
        recording = run._captured.recording
        recording.title = expression.title or recording.title
        recording.notes += expression.notes
        self._show(run, flags)

    def _record_cell(self, flags: argparse.Namespace, cell: str, local_ns: dict[str, Any] | None) -> None:
        shell = self.shell
        source = "\n" + shell.transform_cell(cell)  # The magic is the cell's first line.
        file = shell.compile.cache(source, _cell_number(shell), raw_code=source)
        code = shell.compile(shell.transform_ast(shell.compile.ast_parse(source, file)), file, "exec")
        run = None
        try:
            with record(rules=flags.rules) as run:
                exec(code, shell.user_global_ns, shell.user_ns if local_ns is None else local_ns)
        finally:
            if run and run.stages:
                run._captured.recording.title = "recorded cell"
                self._show(run, flags)

    def _show(self, run: Capture, flags: argparse.Namespace) -> None:
        if flags.out:
            self.shell.user_ns[flags.out] = run
        if flags.html:
            print(f"Wrote {run.to_html(flags.html)}")
        if flags.static:
            display(static_output(run._captured), raw=True)
        else:
            display(run)


def _cell_number(shell: Any) -> int:
    """That of the cell which called the magic. Versions of IPython differ on when they count a cell."""
    numbers = getattr(shell.compile, "_filename_map", {})
    files = (frame.f_code.co_filename for frame in outward(sys._getframe()))
    return next((numbers[file] for file in files if file in numbers), shell.execution_count)
