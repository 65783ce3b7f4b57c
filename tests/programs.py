"""The programs of tests/cases, each with a known fault or none, and how a diagnosis of one is scored.

A program is one file, `cases/<kind>/<name>.py`. The kinds are `healthy` and the sections of
docs/reference/checks.md. It has:

- a docstring that says what goes wrong.
- `CHECK`: the check whose finding must come first.
- `SETTINGS`: the keywords of `ax.capture`, with at least `dtype` and `mode`.
- `build(fixed=False)`, which seeds torch and returns `(fn, args)`: the faulty code, or the same with the fault mended.
- `# culprit` at the end of each line that may rightly be blamed. These marks and `CHECK` are model-labelled.

Where they apply, it also has:

- `RAISES = True`, if the faulty code raises in eager mode.
- `FIXED_SETTINGS`: the keywords that differ for the fixed code.
- `BACKEND`: the backend with which the code is compiled.

A healthy program has no `CHECK` and no marks, and its `build` takes no argument.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from helpers import CASES, load_file
from torch.utils._pytree import tree_leaves

import ampexplore as ax


@dataclass
class Program:
    name: str
    file: str
    build: Callable
    settings: dict
    fixed_settings: dict
    backend: str | None
    check: str | None
    culprits: set[int]
    raises: bool

    @classmethod
    def from_file(cls, path):
        module = load_file(path)
        check = getattr(module, "CHECK", None)
        lines = enumerate(path.read_text().splitlines(), 1)
        culprits = {number for number, line in lines if line.rstrip().endswith("# culprit")}
        if bool(check) != bool(culprits):
            raise ValueError(f"{path} needs both a CHECK and a `# culprit` mark, or neither if it is healthy")
        return cls(
            name=path.stem,
            file=str(path),
            build=module.build if check else lambda fixed: module.build(),
            settings=module.SETTINGS,
            fixed_settings=getattr(module, "FIXED_SETTINGS", {}),
            backend=getattr(module, "BACKEND", None),
            check=check,
            culprits=culprits,
            raises=getattr(module, "RAISES", False),
        )

    @property
    def is_slow_only(self):
        """Whether the fault is only waste, for which a note is the right finding."""
        return Path(self.file).parent.name == "waste"

    def capture(self, fixed):
        fn, args = self.build(fixed)
        if self.backend:
            fn = torch.compile(fn, backend=self.backend)
        settings = self.settings | (self.fixed_settings if fixed else {})
        if settings["mode"] == "train":
            settings.setdefault("loss", total)
        return ax.capture(fn, args, **settings)

    def miss(self, findings):
        """What is wrong with the diagnosis of the faulty code, or None."""
        if not findings:
            return "no finding"
        first = findings[0]
        if first.severity == "note" and not self.is_slow_only:
            return "only a note"
        if first.file != self.file or first.line not in self.culprits:
            return f"line {first.line}, not {sorted(self.culprits)}"
        if first.check != self.check:
            return f"{first.check}, not {self.check}"
        return None


def load_programs(folder=CASES):
    """All programs, by name."""
    programs = {}
    for path in sorted(folder.glob("*/*.py")):
        if path.stem in programs:
            raise ValueError(f"{path} has the same name as {programs[path.stem].file}")
        programs[path.stem] = Program.from_file(path)
    return programs


def total(output):
    return sum(t.sum() for t in tree_leaves(output) if isinstance(t, torch.Tensor) and t.requires_grad)


def alarms(findings):
    return [finding for finding in findings if finding.severity != "note"]


PROGRAMS = load_programs()
FAULTY = [program for program in PROGRAMS.values() if program.check]
