"""`%ampgraph` and `%%ampgraph`."""

from __future__ import annotations

import argparse
import ast
import builtins
import difflib
import keyword
import re
import symtable
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, needs_local_scope, no_var_expand
from IPython.display import display

from .analysis.checks import import_hint
from .api.capture import Capture, capture, compare
from .api.comparison import Comparison
from .api.op_check import OpCheck, check_op
from .api.outputs import static_output
from .api.record import record
from .model.destination import check_destination
from .model.dtypes import parse_autocast_dtype
from .model.recording import MODES, RULES
from .runtime.internals.frames import outward
from .runtime.program.expression import FILE_PREFIX, is_reference, parts_of_call, source_file, split_expression

_WORD = re.compile(r"""\s*((?:"[^"]*"|'[^']*'|[^\s"'])+)""")
_FOR_CELLS = ("--rules", "--out", "--html", "--static", "--replay")
_FOR_CHECKS = ("--check", "--against", "--rules", "--out", "--html")
_STRING = r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
_ARGUMENT = re.compile(r"""(?<![\w`(])(?:autocast=False|fake=True|(loss|loss_scale|mode|rules)=(?:['"](\w+)['"])?)""")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"%ampgraph: {message}. See %ampgraph --help.")


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="%ampgraph",
        usage="%%ampgraph [flags] EXPRESSION\n       %%%%ampgraph [--rules R] [--out NAME] [--html PATH] "
        "[--static] [--replay]",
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
    add("--check", action="store_true", help="check the op that is called, across dtypes, sizes, layouts and modes")
    add(
        "--against",
        metavar="EXPRESSION",
        help="compare the values with those of this one; quote it if it has spaces. With --check, the reference",
    )
    add("--out", metavar="NAME", help="keep the capture, the comparison or the check in this variable")
    add("--html", metavar="PATH", help="also write a one-file report")
    add(
        "--static",
        action="store_true",
        help="capture the compiled stages now, for an output that needs no kernel",
    )
    add("--replay", action="store_true", help="keep a cell's step so that it can be diagnosed and repaired")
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
            at = match.end()
            break
        if not is_value and not word.startswith("--") and line[at:].strip() != "-h":
            break
        words.append(_unquoted(word, is_python=words[-1:] == ["--against"] or word.startswith("--against=")))
        at = match.end()
    return words, _without_comment(line[at:]).rstrip("; ")


def _unquoted(word: str, is_python: bool) -> str:
    """Within an expression, as in `model(batch["x"])`, quotes are Python's."""
    return re.sub(r"""^((?:--against=)?)(["'])(.*)\2$""" if is_python else r"""()(["'])(.*?)\2""", r"\1\3", word)


def _without_comment(line: str) -> str:
    return re.sub(f"({_STRING})|#.*", r"\1", line).strip()


def _in_flags(advice: str) -> str:
    """Advice that names arguments of `capture`, with the flags that set them."""

    def flag(match: re.Match[str]) -> str:
        if match[1]:
            return f"--{match[1].replace('_', '-')} {match[2] or ''}".rstrip()
        return "--fake" if match[0] == "fake=True" else "--no-autocast"

    return _ARGUMENT.sub(flag, advice)


def _check_flags(flags: argparse.Namespace) -> None:
    if flags.out is not None and (not flags.out.isidentifier() or keyword.iskeyword(flags.out)):
        _PARSER.error(f"--out needs a variable's name, not {flags.out!r}")
    if flags.against is not None:
        try:
            ast.parse(flags.against, mode="eval")
        except SyntaxError:
            _PARSER.error(f"--against got {flags.against!r}, which is no expression. Quote one that has spaces")
    try:
        if flags.html is not None:
            flags.html = check_destination(flags.html).absolute()
        if flags.dtype is not None:
            parse_autocast_dtype(flags.dtype)
    except (OSError, ValueError) as mistake:
        raise UsageError(f"%ampgraph: {_in_flags(str(mistake))}") from None


def _check_cell_flags(words: list[str], source: str) -> None:
    if source:
        _PARSER.error(f"%%ampgraph takes only flags on its line. Put {source!r} on the next one")
    for flag in (word.partition("=")[0] for word in words):
        if flag in _PARSER._option_string_actions and flag not in _FOR_CELLS:
            _PARSER.error(
                f"%%ampgraph records the cell as it is, with its own autocast regions and backward, so {flag} does "
                f"not apply. It takes {', '.join(_FOR_CELLS)}"
            )


def _check_op_flags(words: list[str]) -> None:
    for flag in (word.partition("=")[0] for word in words):
        if flag in _PARSER._option_string_actions and flag not in _FOR_CHECKS:
            _PARSER.error(
                f"--check tries all dtypes and modes, so {flag} does not apply. It takes {', '.join(_FOR_CHECKS[1:])}"
            )


def _checked_expression(source: str, namespace: dict[str, Any]) -> ast.expr:
    words = re.sub(_STRING, "''", source).split()
    if any(word.partition("=")[0] in _PARSER._option_string_actions for word in words if word != "-h"):
        _PARSER.error("flags go before the expression")
    try:
        body = ast.parse(source, mode="eval").body
    except SyntaxError as error:
        _PARSER.error(f"{source!r} is not a Python expression ({error.msg})")
    known, scopes = [*namespace, *vars(builtins)], [symtable.symtable(source, "", "eval")]
    for scope in scopes:
        scopes += scope.get_children()
    symbols = [symbol for scope in scopes for symbol in scope.get_symbols()]
    known += [symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_parameter()]
    if name := next((symbol.get_name() for symbol in symbols if symbol.get_name() not in known), None):
        problem = f"name {name!r} is not defined"
        guess = "".join(f"Did you mean {near!r}?" for near in difflib.get_close_matches(name, known, 1))
        raise UsageError(f"%ampgraph: {problem}. {import_hint(problem) or guess}".rstrip())
    return body


def _evaluated(source: str, namespace: dict[str, Any]) -> Any:
    _checked_expression(source, namespace)
    return eval(compile(source, source_file(source), "eval"), namespace)


@magics_class
class AmpMagics(Magics):
    shell: Any

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def ampgraph(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Any:
        words, source = _split_flags(line)
        flags = _PARSER.parse_args(words)
        if flags.help:
            print(_PARSER.format_help())
            return None
        _check_flags(flags)
        if cell is not None:
            _check_cell_flags(words, source)
            return self._record_cell(flags, cell, local_ns)
        if not source:
            _PARSER.error("give a call or an expression after the flags, as in %ampgraph model(x)")
        namespace = self.shell.user_ns | (local_ns or {})
        if flags.check:
            _check_op_flags(words)
            self._check_op(flags, source, namespace)
        elif flags.against is None:
            self._show(self._capture(flags, source, namespace), flags)
        else:
            self._compare(flags, [self._capture(flags, one, namespace) for one in (flags.against, source)])
        return None

    ampgraph.__doc__ = _PARSER.format_help()

    def _capture(self, flags: argparse.Namespace, source: str, namespace: dict[str, Any]) -> Capture:
        body = _checked_expression(source, namespace)
        with self._traceback_from(FILE_PREFIX):
            is_uncalled = is_reference(body) and callable(_evaluated(source, namespace))
            if is_uncalled or isinstance(body, (ast.Name, ast.Lambda)):
                call = f"{source if is_uncalled else 'model'}(x)"
                raise UsageError(f"%ampgraph: {source} runs nothing by itself. Give a call, as in %ampgraph {call}")
            expression = split_expression(source, namespace)
            loss, loss_scale = (_evaluated(text or "None", namespace) for text in (flags.loss, flags.loss_scale))
        try:
            run = expression.from_its_line(
                capture,
                expression.fn,
                expression.args,
                expression.kwargs,
                dtype=flags.dtype,
                mode=flags.mode,
                rules=flags.rules,
                loss=loss,
                loss_scale=loss_scale,
                autocast=not flags.no_autocast,
                backward_in_autocast=flags.backward_in_autocast,
                fake=flags.fake,
            )
        except (TypeError, ValueError) as mistake:  # What the user's code raises is in the capture.
            raise UsageError(f"%ampgraph: {_in_flags(str(mistake))}") from mistake
        recording = run._captured.recording
        recording.title = expression.title or recording.title
        recording.notes += expression.notes
        if program := run._captured.program:
            program.names.spelled = expression.spelled
        return run

    def _compare(self, flags: argparse.Namespace, runs: list[Capture]) -> None:
        try:
            comparison = compare(*runs)
        except (ValueError, RuntimeError) as refusal:
            raise UsageError(f"%ampgraph: {_in_flags(str(refusal))}") from refusal
        self._keep(comparison, flags)
        display(comparison)

    def _check_op(self, flags: argparse.Namespace, source: str, namespace: dict[str, Any]) -> None:
        call = _checked_expression(source, namespace)
        if not (isinstance(call, ast.Call) and is_reference(call.func)):
            raise UsageError("%ampgraph: --check needs a call of the op, as in %ampgraph --check my_op(x, w)")
        with self._traceback_from(FILE_PREFIX):
            op, args, kwargs = parts_of_call(call, source, namespace)
            reference = None if flags.against is None else _evaluated(flags.against, namespace)
        if flags.against is not None and not callable(reference):
            raise UsageError("%ampgraph: with --check, --against takes the reference itself, as in --against plain_op")
        try:
            check = check_op(op, args, kwargs, reference=reference, rules=flags.rules)
        except (TypeError, ValueError) as mistake:
            raise UsageError(f"%ampgraph: {_in_flags(str(mistake))}") from mistake
        self._keep(check, flags)
        display(check)

    def _keep(self, result: Capture | Comparison | OpCheck, flags: argparse.Namespace) -> None:
        if flags.out:
            self.shell.user_ns[flags.out] = result
        if flags.html:
            print(f"Wrote {result.to_html(flags.html)}")

    def _record_cell(self, flags: argparse.Namespace, cell: str, local_ns: dict[str, Any] | None) -> Any:
        """Gives the value of the cell's last expression."""
        shell = self.shell
        source = "\n" * _lines_above(shell, cell) + shell.transform_cell(cell)
        file = shell.compile.cache(source, _cell_number(shell), raw_code=source)
        tree = shell.transform_ast(shell.compile.ast_parse(source, file))
        last = tree.body[-1] if tree.body else None
        value: ast.expr = ast.Constant(None)
        if isinstance(last, ast.Expr):
            last_line = source.split("\n")[(last.end_lineno or last.lineno) - 1]
            if not _without_comment(last_line).endswith(";"):
                value = last.value
                tree.body.pop()
        statements = shell.compile(tree, file, "exec")
        result = shell.compile(ast.fix_missing_locations(ast.Expression(value)), file, "eval")
        scopes = shell.user_global_ns, shell.user_ns if local_ns is None else local_ns
        run = None
        try:
            with self._traceback_from(file), record(rules=flags.rules, replay=flags.replay) as run:
                exec(statements, *scopes)
                return eval(result, *scopes)
        finally:
            if run and run.stages:
                run._captured.recording.title = "recorded cell"
                self._show(run, flags)

    @contextmanager
    def _traceback_from(self, file: str) -> Iterator[None]:
        """An exception of the user's code is shown as in any cell, without the frames of the magic."""
        try:
            yield
        except Exception as error:
            if isinstance(error, NameError) and (hint := import_hint(str(error))):
                print(hint, file=sys.stderr)
            frames = error.__traceback__
            while frames and not frames.tb_frame.f_code.co_filename.startswith(file):
                frames = frames.tb_next
            if frames and not hasattr(error, "_render_traceback_"):
                lines = self.shell.InteractiveTB.structured_traceback(type(error), error, frames, tb_offset=0)
                vars(error)["_render_traceback_"] = partial(list, lines)
            raise

    def _show(self, run: Capture, flags: argparse.Namespace) -> None:
        recording = run._captured.recording
        for notes in (recording.notes, recording.stages["eager"].notes):
            notes[:] = map(_in_flags, notes)
        self._keep(run, flags)
        if flags.static:
            display(static_output(run._captured), raw=True)
        else:
            display(run)


def _lines_above(shell: Any, cell: str) -> int:
    """The magic's own line, and the blank lines before and after it, which IPython drops."""
    typed = shell.history_manager.input_hist_raw[-1]
    above = typed if typed.lstrip().startswith("%%ampgraph") and cell.strip() in typed else ""
    return 1 + sum(text[: len(text) - len(text.lstrip())].count("\n") for text in (above, cell))


def _cell_number(shell: Any) -> int:
    """That of the cell which called the magic. Versions of IPython differ on when they count a cell."""
    numbers = getattr(shell.compile, "_filename_map", {})
    files = (frame.f_code.co_filename for frame in outward(sys._getframe()))
    return next((numbers[file] for file in files if file in numbers), shell.execution_count)
