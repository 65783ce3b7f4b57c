"""Finds the function that pasted code must wrap to reach a call, and which of its calls that is.

Line numbers cannot be known under `torch.compile`, so pasted code counts calls instead.
"""

from __future__ import annotations

import functools
import keyword
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn
from torch.autograd.function import BackwardCFunction

from ..model.accuracy import CallSite
from ..model.recording import Recording
from ..model.repair import MODULE_WRAPPERS, PASTED_FRAMES, Patch
from ..recorder.eager.calls import call_name
from ..rerun.plan import SitePlan
from ..rerun.sites import Locator, in_backward, is_outside_torch, users_frames
from ..rerun.upcast import in_float32, writes_half
from ..runtime.internals import frames
from ..runtime.internals.autograd import function_of
from ..runtime.internals.compat import HALF_DTYPES
from ..runtime.internals.ops import Args, Kwargs
from ..runtime.program.program import Program

TAKEN_NAMES = PASTED_FRAMES | {"contextlib", "functools", "torch", "tree_map", "Float32Calls", "with_float32_calls"}
_UNFIT = ("self", "apply", "path", "layer")


class PatchTarget(NamedTuple):
    """A method of a module or of a custom Function. With no `holder`, the captured function or the loss."""

    variable: str
    holder: Any = None
    path: str = ""
    method: str = ""


Reached = dict[PatchTarget, dict[CallSite, str]]  # With the `__name__` of each site's function.


class PatchTargets:
    """`variables` are what pasted code refers to, under the user's own names as far as they are known."""

    def __init__(self, program: Program) -> None:
        fn = program.fn
        self.variables: dict[str, Any] = {}
        self._modules: dict[int, PatchTarget] = {}
        roots = [("model", fn), ("model", getattr(fn, "__self__", None)), *program.names.reachable]
        for name, root in [*roots, ("loss_fn", program.loss)]:
            if isinstance(root, nn.Module) and id(unwrapped(root)) not in self._modules:
                variable = self._variable(name, "model", root)
                for path, module in unwrapped(root).named_modules():
                    self._modules.setdefault(id(module), PatchTarget(variable, module, path))
        self._fn = PatchTarget(self._variable(getattr(fn, "__name__", ""), "fn", fn))
        self._loss = PatchTarget(self._variable(getattr(program.loss, "__name__", ""), "loss_fn", program.loss))
        self._in_loss = False

    def tracking(self, program: Program) -> Program:
        """The program, such that `here` can tell the loss from the function."""
        if (loss := program.loss) is None:
            return program

        def flagged(output: Any) -> Any:
            self._in_loss = True
            try:
                return loss(output)
            finally:
                self._in_loss = False

        return replace(program, loss=flagged)

    def here(self) -> PatchTarget | None:
        """Of the call that is running. None in backward, outside any module and custom Function."""
        for frame in users_frames():
            code = frame.f_code
            if not code.co_argcount or not (code.co_name == "forward" or is_outside_torch(frame)):
                continue
            first = frame.f_locals.get(code.co_varnames[0])
            if isinstance(first, BackwardCFunction) and code.co_name == "backward":
                function = function_of(first)
                return PatchTarget(self._variable(function.__name__, "Function", function), function, "", "backward")
            method = getattr(type(first), code.co_name, None)
            if id(first) in self._modules and callable(method) and not code.co_name.startswith("__"):
                return self._modules[id(first)]._replace(method=code.co_name)
        return None if in_backward() else self._loss if self._in_loss else self._fn

    def patch(self, owner: PatchTarget, sites: dict[CallSite, str], survey: Survey | None) -> Patch:
        """Without a survey, the whole of the owner runs in float32."""
        calls = tuple((name, survey.numbers(owner, name)) for name in dict.fromkeys(sites.values())) if survey else ()
        thing = unwrapped(self.variables[owner.variable])
        kind = (
            type(thing).__name__ if isinstance(thing, nn.Module) else getattr(thing, "__name__", type(thing).__name__)
        )
        is_static = isinstance(owner.holder, type)
        return Patch(owner.variable, kind, owner.path, owner.method, calls, tuple(sites), is_static)

    def subject(self, patches: list[Patch]) -> str:
        """The variable that users know as their model: the first module that is patched, or else the function."""
        patched = {patch.variable for patch in patches if patch.in_module} - {self._loss.variable}
        return next((variable for variable in self.variables if variable in patched), self._fn.variable)

    def _variable(self, name: str, otherwise: str, thing: Any) -> str:
        if known := next((name for name, other in self.variables.items() if other is thing), None):
            return known
        if not name.isidentifier() or keyword.iskeyword(name) or name in TAKEN_NAMES or name in _UNFIT:
            name = otherwise
        while name in self.variables:
            name += "_"
        self.variables[name] = thing
        return name

    @contextmanager
    def changed(
        self, owners: Iterable[PatchTarget], change: Callable[[dict[str, Any]], None]
    ) -> Iterator[Callable[[Program], Program]]:
        """`change` may assign to the variables and to these owners' methods. Gives what makes a program use them."""
        with ExitStack() as stack:
            for owner in owners:
                if owner.holder is not None:
                    stack.enter_context(_put_back(owner.holder, owner.method))
            variables = dict(self.variables)
            change(variables)
            fn = variables[self._fn.variable]
            is_method = isinstance(fn, types.MethodType) and id(fn.__self__) in self._modules
            fn = vars(fn.__self__).get(fn.__name__, fn) if is_method else fn
            yield lambda program: replace(program, fn=fn, loss=variables[self._loss.variable])


def unwrapped(thing: Any) -> Any:
    """The module within compile and DDP wrappers, as pasted code finds it."""
    while type(thing).__name__ in MODULE_WRAPPERS:
        (thing,) = thing.children()
    return thing


@contextmanager
def _put_back(holder: Any, name: str) -> Iterator[None]:
    before = vars(holder).get(name)
    try:
        yield
    finally:
        if before is not None:
            setattr(holder, name, before)
        elif name in vars(holder):
            delattr(holder, name)


def is_whole(owner: PatchTarget, sites: Iterable[CallSite], recording: Recording) -> bool:
    """One of torch's own layers that calls no other is simply run in float32 as a whole."""
    module = owner.holder
    if not isinstance(module, nn.Module) or owner.method != "forward":
        return False
    if frames.owner(getattr(getattr(type(module).forward, "__code__", None), "co_filename", "")) != "torch":
        return False
    if any(tensor.dtype in HALF_DTYPES for tensor in (*module.parameters(), *module.buffers())):
        return False
    paths = {call.module for call, _ in recording.stages["eager"].calls()}
    own = next(iter(sites)).module
    has_called = any(path != own and path.startswith(own and f"{own}.") for path in paths)
    return not has_called or next(module.children(), None) is None


class Survey(SitePlan):
    """Numbers the float32 calls within each run of their owners.

    A number that counts the rounds of a loop is wrong for another length, so there all calls of that name are taken,
    unless it `counts_in_loops`.
    """

    def __init__(self, locator: Locator, sites: Iterable[CallSite], owners: PatchTargets) -> None:
        super().__init__(locator, sites)
        self._owners = owners
        self.counts_in_loops = False
        self._running: list[tuple[PatchTarget, dict[str, Counter[CallSite | None]]]] = []
        self._after_loop: set[tuple[PatchTarget, str]] = set()
        self._numbers: dict[tuple[PatchTarget, str], set[int]] = defaultdict(set)
        self._has_others: set[tuple[PatchTarget, str]] = set()

    def wrap(self, owners: Iterable[PatchTarget], variables: dict[str, Any]) -> None:
        for owner in owners:
            if owner.holder is None:
                variables[owner.variable] = functools.partial(self._run, owner, variables[owner.variable])
            else:
                method = getattr(owner.holder, owner.method)
                counted = functools.update_wrapper(functools.partial(self._run, owner, method), method)
                setattr(
                    owner.holder, owner.method, staticmethod(counted) if isinstance(owner.holder, type) else counted
                )

    def call(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        is_float32 = self.site_of(func) is not None and not writes_half(func, args, kwargs)
        name, owner = getattr(func, "__name__", ""), self._owners.here() if is_float32 else None
        site = self.locator.locate(call_name(func)).site if self._running else None
        for running, counts in self._running:
            counts[name][site] += 1
            if running == owner:
                self._numbers[running, name].add(counts[name].total())
                if max(counts[name].values()) > 1:
                    self._after_loop.add((running, name))
            elif not is_float32:
                self._has_others.add((running, name))
        return in_float32(func, args, kwargs) if is_float32 else func(*args, **kwargs)

    def numbers(self, owner: PatchTarget, name: str) -> tuple[int, ...] | None:
        """None: all calls of that name."""
        takes_all = (owner, name) not in self._has_others or (owner, name) in self.uncounted
        return None if takes_all else tuple(sorted(self._numbers[owner, name]))

    @property
    def uncounted(self) -> set[tuple[PatchTarget, str]]:
        """The names of which further calls are taken than the sites have."""
        return set() if self.counts_in_loops else self._after_loop & self._has_others

    def _run(self, owner: PatchTarget, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._running.append((owner, defaultdict(Counter)))
        try:
            return fn(*args, **kwargs)
        finally:
            self._running.pop()
