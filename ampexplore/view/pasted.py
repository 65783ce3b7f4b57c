"""The source that users paste to keep call sites in float32. It needs only torch, and dynamo can trace it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

from ..analysis.accuracy import line_of, nodes_by_site
from ..model.op_names import TF32_SETTINGS
from ..model.recording import Recording
from ..model.repair import Patch

_START = """\
import functools
import torch

HALF = (torch.float16, torch.bfloat16)


def widen(x):
    if type(x) in (list, tuple):
        return type(x)([widen(item) for item in x])
    if isinstance(x, torch.Tensor):
        return x.float() if x.dtype in HALF else x
    return torch.float32 if isinstance(x, torch.dtype) and x in HALF else x


{before}def in_float32(fn, /, *args, **kwargs):
    with {regions}:
        return fn(*widen(args), **{{key: widen(value) for key, value in kwargs.items()}})
"""

# It changes a setting through its parent where it can: one that was never set cannot be made so again.
# The setters in `torch.backends` refuse to work once torch's test utilities have been imported.
_WITHOUT_TF32 = """\
@contextlib.contextmanager
def without_tf32():
    read, write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    with contextlib.ExitStack() as stack:
        for setting in [("generic", "all"), *(("cuda", kind) for kind in ("all", "matmul", "conv", "rnn"))]:
            if read(*setting) != "ieee":
                stack.callback(write, *setting, read(*setting))
                write(*setting, "ieee")
        yield


@torch.compiler.disable  # TF32 cannot be switched within a compiled graph.
"""

_CALLS = '''\
class Float32Calls(torch.overrides.TorchFunctionMode):
    """`calls` maps a function's name to "all", or to which of its calls are meant, counted from 1."""

    def __init__(self, calls):
        super().__init__()
        self.calls, self.seen = calls, dict.fromkeys(calls, 0)

    def __torch_function__(self, fn, types, args=(), kwargs=None):
        name = getattr(fn, "__name__", "")
        if name in self.calls:
            self.seen[name] += 1
            if self.calls[name] == "all" or self.seen[name] in self.calls[name]:
{special}                return in_float32(fn, *args, **(kwargs or {{}}))
        return fn(*args, **(kwargs or {{}}))


def run_with(calls, fn, /, *args, **kwargs):
    with Float32Calls(calls):
        return fn(*args, **kwargs)


def with_float32_calls(fn, calls):
    return functools.update_wrapper(functools.partial(run_with, calls, fn), fn, updated=())
'''

# Lines that only some functions need.
_SPECIAL = {
    ("half", "bfloat16"): """\
                if name in ("half", "bfloat16"):
                    return args[0].float()
""",
    ("batch_norm", "instance_norm"): """\
                if name in ("batch_norm", "instance_norm"):  # They write their running statistics.
                    kwargs = kwargs or {}
                    given = [*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")]
                    wide, kwargs = widen(args), {key: widen(value) for key, value in kwargs.items()}
                    result = in_float32(fn, *wide, **kwargs)
                    for old, new in zip(given, [*wide[1:3], kwargs.get("running_mean"), kwargs.get("running_var")]):
                        if old is not new:
                            old.copy_(new)
                    return result
""",
}


def source(patches: list[Patch], recording: Recording) -> str:
    devices = dict.fromkeys(["cpu", "cuda", recording.settings.rules])
    regions = ", ".join(f'torch.autocast("{device}", enabled=False)' for device in devices)
    if _would_use_tf32(patches, recording):
        parts = ["import contextlib\n" + _START.format(regions=f"{regions}, without_tf32()", before=_WITHOUT_TF32)]
    else:
        parts = [_START.format(regions=regions, before="")]
    if names := {name for patch in patches for name, _ in patch.calls}:
        parts.append(_CALLS.format(special="".join(text for key, text in _SPECIAL.items() if names.intersection(key))))
    alike: dict[Patch, list[Patch]] = defaultdict(list)
    for patch in patches:
        alike[replace(patch, path="", sites=())].append(patch)
    return "\n\n".join([*parts, "\n".join(_statement(group, recording) for group in alike.values())])


def _would_use_tf32(patches: list[Patch], recording: Recording) -> bool:
    sites = {site for patch in patches for site in patch.sites}
    ids = nodes_by_site(recording, sites)
    nodes = (recording.by_id[node_id] for site in sites for node_id in ids[site])
    return any(TF32_SETTINGS.get(node.short_op) in recording.tf32 for node in nodes)


def _statement(group: list[Patch], recording: Recording) -> str:
    patch = group[0]
    places = dict.fromkeys(line_of(site) for member in group for site in member.sites)
    lines = ["# " + " ".join(f"{recording.place(at)}  {recording.code(at)}".split()) for at in places if at]
    owner, indent = patch.variable, ""
    if any(member.path for member in group):
        lines += ["for path in [", *(f"    {member.path!r}," for member in group), "]:"]
        lines.append(f"    layer = {owner}.get_submodule(path)")
        owner, indent = "layer", "    "
    target = f"{owner}.{patch.method}" if patch.method else owner
    calls = ", ".join(f"{name!r}: {_which(numbers)}" for name, numbers in patch.calls)
    wrapped = f"with_float32_calls({target}, {{{calls}}})" if calls else f"functools.partial(in_float32, {target})"
    lines.append(f"{indent}{target} = {f'staticmethod({wrapped})' if patch.is_static else wrapped}")
    return "\n".join(lines) + "\n"


def _which(numbers: tuple[int, ...] | None) -> str:
    if numbers is None:
        return "'all'"
    steps = {later - earlier for earlier, later in pairwise(numbers)}
    if len(numbers) > 4 and len(steps) == 1:
        return repr(range(numbers[0], numbers[-1] + 1, steps.pop()))
    return repr(list(numbers))
