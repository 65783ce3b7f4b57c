"""Every program of tests/cases, broken and fixed, is diagnosed alike on the device and under its imitation."""

import atexit
import contextlib
import dataclasses
import functools
import linecache
import shutil
import tempfile
from pathlib import Path

import helpers
import programs
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from .checks import Check, device_of, first_line

# The programs were written for a CPU. Both sides run this edition of them.
FOR_CUDA = {'"cpu"': '"cuda"', ".numpy()": ".cpu().numpy()", "torch.from_numpy(": "torch.as_tensor("}


def load(device):
    folder = Path(tempfile.mkdtemp(), "cases")
    atexit.register(shutil.rmtree, folder.parent, ignore_errors=True)
    shutil.copytree(helpers.CASES, folder, ignore=shutil.ignore_patterns("__pycache__"))
    for path in folder.rglob("*.py") if device == "cuda" else ():
        path.write_text(functools.reduce(lambda text, pair: text.replace(*pair), FOR_CUDA.items(), path.read_text()))
    return programs.load_programs(folder).values()


class CpuDraws(TorchDispatchMode):
    """Random weights and inputs come from the CPU's generator, so that both sides start from the same numbers."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, op._schema
        if not (schema.name.startswith("aten::rand") or any(one.name == "generator" for one in schema.arguments)):
            return op(*args, **kwargs)
        cpu_args, cpu_kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
        drawn = op(*cpu_args, **cpu_kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
        return kwargs.get("out", args[0]).copy_(drawn) if schema.is_mutable else drawn.to(self.device)


def placed(program, side):
    def build(fixed):
        with contextlib.nullcontext() if side.imitated else CpuDraws(side.device):
            return program.build(fixed)

    rules = {"rules": "cuda"} if side.device == "cuda" else {}
    return dataclasses.replace(program, build=build, settings=program.settings | rules)


def blamed(finding, program):
    """By the line's text, which outlives edits of the file and releases of torch."""
    lines = [linecache.getline(site.file, site.line) for site in finding.sites if site.file == program.file]
    return f"{finding.severity} {finding.check} at `{lines[0].partition('  #')[0].strip() if lines else ''}`"


def diagnosed(program, side):
    found = {}
    for fixed in (False, True) if program.culprits else (True,):
        with contextlib.nullcontext() if side.place == "cpu" else torch.device(side.place):
            run = placed(program, side).capture(fixed)
            findings = run.diagnose()
        # Notes are advice on the kernels that ran. Only a program whose fault is its speed rests on one.
        telling = programs.alarms(findings) or (findings[:1] if program.is_slow_only and not fixed else [])
        found["fixed" if fixed else "broken"] = {
            "raises": run.exception is not None,
            "findings": [blamed(finding, program) for finding in telling],
            "said": [first_line(run.exception)] if run.exception else [finding.message for finding in telling[:1]],
        }
    return found


def checks(target):
    loaded = load(device_of(target))
    return [Check(program.name, functools.partial(diagnosed, program), compared=True) for program in loaded]
