import importlib.util
import inspect
import os
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

TESTS = Path(__file__).parent
CASES = TESTS / "cases"
COMPILED = ("dynamo", "aot_forward", "aot_backward", "aot_inference")


def load_file(path):
    spec = importlib.util.spec_from_file_location(f"case_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_case(name):
    """A program of tests/cases as a new module, which the test may change."""
    (path,) = CASES.glob(f"*/{name}.py")
    return load_file(path)


def skip_if_torch_cures(name):
    """Some programs go wrong only where `clamp` passes a gradient at its bound. Torch 2.16 passes none."""
    if name not in ("clamp_below_one", "angular_margin"):
        return
    at_bound = torch.ones(1, requires_grad=True)
    at_bound.clamp(max=1).backward()
    if not at_bound.grad:
        pytest.skip("this torch gives these programs finite gradients")


def line_of(thing, text):
    """The number of the one line of a function or class that holds this text."""
    lines, first = inspect.getsourcelines(thing)
    (offset,) = [index for index, line in enumerate(lines) if text in line]
    return max(first, 1) + offset


def dtypes_in(thing):
    return tuple(str(t.dtype).removeprefix("torch.") for t in tree_leaves(thing) if isinstance(t, torch.Tensor))


def rows(table, **wanted):
    return [row for row in table.itertuples() if all(getattr(row, k) == v for k, v in wanted.items())]


def one(table, **wanted):
    (row,) = rows(table, **wanted)
    return row


def listing(table, *columns):
    """A table as short text, without its views."""
    shown = table[~table.kind.isin(["view", "placeholder"])]

    def cell(value):
        return ",".join(map(str, value)) if isinstance(value, tuple) else "-" if value is None else str(value)

    return "\n".join(" ".join(cell(value) for value in row) for row in shown[list(columns)].itertuples(index=False))


def same_bits(a, b):
    if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
        return type(a) is type(b) and (a == b or (a != a and b != b))
    if (a.dtype, a.shape, a.layout) != (b.dtype, b.shape, b.layout):
        return False
    with torch.inference_mode():  # `to_dense` writes in place, which an inference tensor refuses elsewhere.
        a, b = (t.detach().to_dense().resolve_conj().resolve_neg().flatten().clone() for t in (a, b))
    a, b = (torch.empty(t.shape, dtype=t.dtype).copy_(t).view(torch.uint8) for t in (a, b))
    return torch.equal(a, b)


def all_same_bits(a, b):
    a, b = tree_leaves(a), tree_leaves(b)
    return len(a) == len(b) and all(map(same_bits, a, b))


class PlainLog(TorchDispatchMode):
    """The ops and dtypes that plain PyTorch shows a dispatch mode."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.ops.append((str(func), dtypes_in(result)))
        return result


def require(found, what):
    """Skip where something is missing, except in CI."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return found
