"""What a check is, and when the device and its imitation agree."""

import functools
import importlib
import importlib.util
import math
from collections.abc import Callable
from dataclasses import dataclass

import ampexplore as ax


class Skip(Exception):
    """The check cannot be made on this machine."""


class Miss(Exception):
    """The check failed, and has figures to show all the same."""

    def __init__(self, why, found):
        super().__init__(why)
        self.found = found


@dataclass(frozen=True)
class Side:
    """One side of a comparison: the device itself, or CPU tensors under its rules in a process that sees no GPU.

    `target` is what the suite was asked to run on: "cuda", "cpu" or "virtual".
    """

    target: str
    imitated: bool = False

    @property
    def device(self):
        return device_of(self.target)

    @property
    def place(self):
        """Where tensors go that are made outside a capture."""
        return "cpu" if self.imitated else self.device

    def capture(self, fn, *args, **options):
        return ax.capture(fn, args, rules=self.device, **options)

    def run(self, fn):
        """Code that was written for the device. On the device it is plain PyTorch, with nothing of ours."""
        if not self.imitated:
            return fn()
        import torch

        results = []
        step = torch.enable_grad()(lambda: results.append(fn()))
        finished(self.capture(step, autocast=False, mode="no_grad"))
        return results[0]


@dataclass(frozen=True)
class Check:
    """`run` takes a `Side`, and raises or returns what it found as JSON data.

    - `compared`: it runs on both sides, whose results must agree; floats within `tolerance`.
    - `spoils`: it leaves its process unfit for another check.
    - `alone`: nothing else may run meanwhile.
    """

    name: str
    run: Callable
    compared: bool = False
    tolerance: float = 0.03
    spoils: bool = False
    alone: bool = False


class Group(list):
    """A decorator that lists functions as checks; with `each`, once for each value of their second argument."""

    def __call__(self, each=None, **options):
        def add(fn):
            if each is None:
                self.append(Check(fn.__name__, fn, **options))
            for value in each or ():
                self.append(Check(f"{fn.__name__}.{value}", lambda side, value=value: fn(side, value), **options))
            return fn

        return add


def device_of(target):
    """Torch's name for the device."""
    return "cuda" if target == "virtual" else target


@functools.cache
def checks_of(group, target):
    return {f"{group}.{check.name}": check for check in importlib.import_module(f"gpu.{group}").checks(target)}


def differences(real, imitated, tolerance, path=""):
    """A line for each place where two results differ. What is under "said" is for the reader, and is not compared."""
    if isinstance(real, dict) and isinstance(imitated, dict):
        for key in sorted((real.keys() | imitated.keys()) - {"said"}):
            yield from differences(real.get(key), imitated.get(key), tolerance, f"{path}/{key}")
    elif isinstance(real, float) and isinstance(imitated, float):
        if not math.isclose(real, imitated, rel_tol=tolerance):
            yield f"{path}: {real:.6g} on the device, {imitated:.6g} imitated"
    elif real != imitated:
        yield f"{path}: {real} on the device, {imitated} imitated"


def need(*packages):
    for package in packages:
        if not importlib.util.find_spec(package):
            raise Skip(f"{package} is not installed")


def need_cuda(side):
    if side.device != "cuda":
        raise Skip("the CPU cannot stand in for this")


def finished(run):
    if run.exception:
        raise run.exception
    return run


def assert_no_alarm(findings):
    assert not (alarms := [finding for finding in findings if finding.severity != "note"]), alarms


def first_alarm(findings):
    return next((finding.check for finding in findings if finding.severity != "note"), None)


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def first_line(error):
    return f"{type(error).__name__}: {error}".splitlines()[0][:160]
