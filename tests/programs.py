"""Small programs with a known fault, or none, and how a diagnosis of them is scored.

A program is a function from `fixed` to `(fn, args)`. `# culprit` marks the lines that may rightly be blamed;
the marks are model-labelled.
"""

import inspect
from dataclasses import dataclass
from pathlib import Path

import torch
from helpers import CASES, load_case
from torch.utils._pytree import tree_leaves

import ampexplore as ax

PROGRAMS = []


@dataclass
class Program:
    name: str
    build: object
    settings: dict
    fixed_settings: dict
    file: str
    culprits: set
    check: str | None = None
    is_slow_only: bool = False
    backend: str | None = None

    def capture(self, fixed):
        torch.manual_seed(0)
        fn, args = self.build(fixed)
        settings = self.settings | (self.fixed_settings if fixed else {})
        if self.backend:
            fn = torch.compile(fn, backend=self.backend)
        return ax.capture(fn, args, **{"loss": total if settings["mode"] == "train" else None, **settings})

    def miss(self, findings):
        """What is wrong with the diagnosis of the broken program."""
        if not findings:
            return "no finding"
        first = findings[0]
        if first.severity == "note" and not self.is_slow_only:
            return "only a note"
        if first.file != self.file or first.line not in self.culprits:
            return f"line {first.line}, not {sorted(self.culprits)}"
        return f"{first.check}, not {self.check}" if self.check not in (None, "any", first.check) else None


def total(output):
    return sum(t.sum() for t in tree_leaves(output) if isinstance(t, torch.Tensor) and t.requires_grad)


def alarms(findings):
    return [finding for finding in findings if finding.severity != "note"]


def _marked(lines, first):
    return {number for number, line in enumerate(lines, first) if line.rstrip().endswith("# culprit")}


def case(check, dtype, mode="no_grad", fixed=None, backend=None, **settings):
    """`check` is the one that should come first, or "any"; None for a healthy program."""

    def register(build):
        file = inspect.getsourcefile(build)
        name, culprits = f"{Path(file).stem}.{build.__name__}", _marked(*inspect.getsourcelines(build))
        slow = check in ("promotion", "repeated-cast")
        given = {"dtype": dtype, "mode": mode, **settings}
        PROGRAMS.append(Program(name, build, given, fixed or {}, file, culprits, check, slow, backend))

    return register


def further():
    if not PROGRAMS:
        for path in sorted((CASES / "further").glob("*.py")):
            load_case(f"further/{path.stem}")
        assert [program.name for program in PROGRAMS if bool(program.check) != bool(program.culprits)] == []
    return PROGRAMS


def samples(folder="."):
    """The programs that have a file each."""
    for path in sorted((CASES / folder).glob("*.py")):
        module = load_case(f"{folder}/{path.stem}".removeprefix("./"))

        def build(fixed, module=module):
            return module.build_fixed() if fixed and module.TRUTH else module.build()

        culprits = _marked(path.read_text().splitlines(), 1)
        slow = bool(module.TRUTH) and module.TRUTH["symptom"] == "slow"
        fixed, backend = getattr(module, "FIXED_SETTINGS", {}), getattr(module, "BACKEND", None)
        yield Program(path.stem, build, module.SETTINGS, fixed, str(path), culprits, None, slow, backend)
