"""The source that users paste to keep call sites in float32. It needs only torch, and dynamo can trace it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from textwrap import indent

from ..analysis.accuracy import line_of, nodes_by_site
from ..model.graph import Node
from ..model.op_names import TF32_SETTINGS
from ..model.recording import Recording
from ..model.repair import MODULE_WRAPPERS, Patch, Spelling

_GAP = "\0"  # No source holds it.

_IMPORTS = """\
import functools
import torch
from torch.utils._pytree import tree_map
"""

_WIDEN = """\
def widen_operand(x, half=(torch.float16, torch.bfloat16)):
{dtypes}    return x.float() if isinstance(x, torch.Tensor) and x.dtype in half else x
"""

_DTYPES = """\
    if isinstance(x, torch.dtype) and x in half:
        return torch.float32
"""

_IN_FLOAT32 = """\
def in_float32(fn, /, *args, **kwargs):
    with {regions}:
        return fn(*tree_map(widen_operand, args), **tree_map(widen_operand, kwargs))
"""

# It changes a setting through its parent where it can: one that was never set cannot be made so again.
_WITHOUT_TF32 = """\
@contextlib.contextmanager
def without_tf32():
    with torch.backends.flags(fp32_precision="ieee"), contextlib.ExitStack() as stack:
        for ops in (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn):
            if ops.fp32_precision != "ieee":
                stack.callback(setattr, ops, "fp32_precision", ops.fp32_precision)
                ops.fp32_precision = "ieee"
        yield

@torch.compiler.disable  # TF32 cannot be switched within a compiled graph.
"""

_EVERY_CALL = """\
class Float32Calls(torch.overrides.TorchFunctionMode):
    def __init__(self, calls):
        self.calls = calls

    def __torch_function__(self, fn, types, args=(), kwargs=None):
        if (name := getattr(fn, "__name__", "")) in self.calls:
{widened}        return fn(*args, **(kwargs or {{}}))
"""

_COUNTED_CALLS = """\
class Float32Calls(torch.overrides.TorchFunctionMode):
    def __init__(self, calls):  # For each function's name, which of its calls are meant, counted from 1.
        self.calls, self.seen = calls, dict.fromkeys(calls, 0)

    def __torch_function__(self, fn, types, args=(), kwargs=None):
        if (name := getattr(fn, "__name__", "")) in self.calls:
            self.seen[name] += 1
            if {every}self.seen[name] in self.calls[name]:
{widened}        return fn(*args, **(kwargs or {{}}))
"""

# A partial, unlike a closure, follows its module into a deep copy.
_WITH_CALLS = """\
def run_with_float32_calls(calls, fn, /, *args, **kwargs):
    with Float32Calls(calls):
        return fn(*args, **kwargs)

def with_float32_calls(fn, calls):
    return functools.update_wrapper(functools.partial(run_with_float32_calls, calls, fn), fn, updated=())
"""

# Lines that only some functions need.
_SPECIAL = {
    ("half", "bfloat16"): """\
if name in ("half", "bfloat16"):
    return args[0].float()
""",
    ("batch_norm", "instance_norm"): """\
if name in ("batch_norm", "instance_norm"):  # They write their running statistics.
    given, wide = (args, kwargs or {}), tree_map(widen_operand, (args, kwargs or {}))
    result = in_float32(fn, *wide[0], **wide[1])
    for old, new in zip(*([*a[1:3], k.get("running_mean"), k.get("running_var")] for a, k in (given, wide))):
        if old is not new:
            old.copy_(new)
    return result
""",
}

_MODULE = """\
def repair_{variable}(model):
    while type(model).__name__ in {wrappers}:
        (model,) = model.children()
    if {kind!r} not in [kind.__name__ for kind in type(model).__mro__]:
        raise TypeError({refusal!r} + type(model).__name__)
{statements}
repair_{variable}({name})  # `{name}` must be the {kind} that was captured, or another of its class.
"""

_FUNCTION = """\
if getattr({name}, "__name__", type({name}).__name__) != {kind!r}:  # `{name}` must be the one that was captured.
    raise TypeError({refusal!r})
"""


def source(patches: list[Patch], recording: Recording, spellings: Mapping[str, Spelling] | None = None) -> str:
    """`spellings` are for the variables that the user knows under other names."""
    by_variable: dict[str, list[Patch]] = defaultdict(list)
    for patch in sorted(patches, key=lambda patch: not patch.in_module):
        by_variable[patch.variable].append(patch)
    parts = list(_helpers(patches, recording))
    for variable, group in by_variable.items():
        parts += _uses(group, (spellings or {}).get(variable, Spelling(variable)), recording)
    return "\n".join(parts)


def pieces(
    patches: list[Patch], recording: Recording, variable: str, spellings: Mapping[str, Spelling]
) -> tuple[str, ...]:
    """The source, cut at each place where it names this variable."""
    return tuple(source(patches, recording, {**spellings, variable: Spelling(_GAP)}).split(_GAP))


def _helpers(patches: list[Patch], recording: Recording) -> Iterator[str]:
    sites = {site for patch in patches for site in patch.sites}
    ids = nodes_by_site(recording, sites)
    nodes: list[Node] = [recording.by_id[node_id] for site in sites for node_id in ids[site]]
    calls = [call for patch in patches for call in patch.calls]
    has_tf32 = any(TF32_SETTINGS.get(node.short_op) in recording.tf32 for node in nodes)
    # A site has no nodes if the capture ended before it, or if its call changed nothing there.
    may_name_dtype = any(node.call.names_dtype for node in nodes) or not all(ids[site] for site in sites)
    devices = dict.fromkeys(["cpu", "cuda", recording.settings.rules])
    regions = ", ".join(f'torch.autocast("{device}", enabled=False)' for device in devices)
    yield f"import contextlib\n{_IMPORTS}" if has_tf32 else _IMPORTS
    yield _WIDEN.format(dtypes=_DTYPES if calls and may_name_dtype else "")
    if has_tf32:
        yield _WITHOUT_TF32 + _IN_FLOAT32.format(regions=f"{regions}, without_tf32()")
    else:
        yield _IN_FLOAT32.format(regions=regions)
    if calls:
        yield _mode(calls)
        yield _WITH_CALLS


def _mode(calls: list[tuple[str, tuple[int, ...] | None]]) -> str:
    names = {name for name, _ in calls}
    are_counted = [numbers is not None for _, numbers in calls]
    special = "".join(text for key, text in _SPECIAL.items() if names.intersection(key))
    widened = special + "return in_float32(fn, *args, **(kwargs or {}))\n"
    if not any(are_counted):
        return _EVERY_CALL.format(widened=indent(widened, " " * 12))
    every = "" if all(are_counted) else 'self.calls[name] == "all" or '
    return _COUNTED_CALLS.format(widened=indent(widened, " " * 16), every=every)


def _uses(patches: list[Patch], spelling: Spelling, recording: Recording) -> Iterator[str]:
    """The lines that check one variable, and wrap its functions."""
    alike: dict[Patch, list[Patch]] = defaultdict(list)
    for patch in patches:
        alike[replace(patch, path="", sites=())].append(patch)
    variable = patches[0].variable
    kind = patches[0].kind
    name = spelling.name
    if within := [_statement(group, "model", recording) for key, group in alike.items() if key.in_module]:
        yield _MODULE.format(
            variable=variable,
            name=name,
            kind=kind,
            wrappers=MODULE_WRAPPERS,
            refusal=f"This repair is for the class {kind}, not ",
            statements=indent("".join(within), "    "),
        )
    if others := [_statement(group, name, recording) for key, group in alike.items() if not key.in_module]:
        check = _FUNCTION.format(name=name, kind=kind, refusal=f"This repair is for {kind}, and got something else.")
        yield (spelling.definition or ("" if within else check)) + "".join(others)


def _statement(group: list[Patch], owner: str, recording: Recording) -> str:
    patch = group[0]
    places = dict.fromkeys(line_of(site) for member in group for site in member.sites)
    lines = ["# " + " ".join(f"{recording.place(at)}  {recording.code(at)}".split()) for at in places if at]
    margin = ""
    if len(group) > 1:
        lines += ["for layer in map(model.get_submodule, [", *(f"    {member.path!r}," for member in group), "]):"]
        owner = "layer"
        margin = "    "
    elif patch.path:
        lines.append(f"layer = model.get_submodule({patch.path!r})")
        owner = "layer"
    target = f"{owner}.{patch.method}" if patch.method else owner
    calls = ", ".join(f"{name!r}: {_which(numbers)}" for name, numbers in patch.calls)
    wrapped = f"with_float32_calls({target}, {{{calls}}})" if calls else f"functools.partial(in_float32, {target})"
    lines.append(f"{margin}{target} = {f'staticmethod({wrapped})' if patch.is_static else wrapped}")
    return "\n".join(lines) + "\n"


def _which(numbers: tuple[int, ...] | None) -> str:
    if numbers is None:
        return "'all'"
    steps = {later - earlier for earlier, later in pairwise(numbers)}
    if len(numbers) > 4 and len(steps) == 1:
        return repr(range(numbers[0], numbers[-1] + 1, steps.pop()))
    return repr(list(numbers))
