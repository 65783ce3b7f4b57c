"""Lets a float32 run go on past code that refuses float32, by leaving just that code as it was captured."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..model.dtypes import HALVES
from ..model.graph import Site
from ..model.recording import Recording
from ..recorder.eager.calls import call_name
from ..runtime.internals import frames, hook_points
from ..runtime.internals.compat import BACKWARD_CALLS
from ..runtime.internals.modes import torch_function_off
from ..runtime.internals.ops import Args, Kwargs
from ..runtime.internals.structures import named_tensors
from ..runtime.program.program import Program
from ..runtime.program.refusals import Part
from .converted_call import CallPlace, called_at
from .custom_functions import FunctionApply, hook_backward, is_torchs_own
from .device_bound import kernels_in
from .half_writes import KernelWrites
from .sites import line_here
from .upcast import reads_bits
from .widening import AllInFloat32

Runner = Callable[[Any, Args, Kwargs], Any]

_QUESTIONS = frozenset("dtype itemsize element_size is_cuda".split())


class Parts:
    """Sees each part of the code that a run meets. `around` decides what becomes of it."""

    def hook(self, stack: ExitStack, is_active_here: Callable[[], bool]) -> None:
        @hook_points.hook(stack, "torch.nn.Module.__call__")
        def call(stock: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or not is_active_here():
                return stock(module, *args, **kwargs)
            return self.around(Part("module", qualified(type(module))), _call, partial(stock, module), args, kwargs)

    def call(self, run: Runner, func: Any, args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError

    def function(self, run: Runner, func: FunctionApply, args: Args, kwargs: Kwargs) -> Any:
        if is_torchs_own(func.cls):
            return run(func, args, kwargs)
        return self.around(Part("function", qualified(func.cls)), run, func, args, kwargs)

    def around(self, part: Part, run: Runner, func: Any, args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError


class Rehearsal(Parts):
    """Notes what each part is given, and each question is answered, in a run as captured."""

    def __init__(self) -> None:
        self.as_captured: dict[Part, list[Any]] = defaultdict(list)

    def call(self, run: Runner, func: Any, args: Args, kwargs: Kwargs) -> Any:
        name = call_name(func)
        if name not in _QUESTIONS:
            return self.around(Part("call", name, line_here()), run, func, args, kwargs)
        answer = run(func, args, kwargs)
        self.as_captured[Part("question", name, line_here())].append(answer)
        return answer

    def around(self, part: Part, run: Runner, func: Any, args: Args, kwargs: Kwargs) -> Any:
        self.as_captured[part].append(_places(args, kwargs))
        return run(func, args, kwargs)


class Concessions(Parts):
    """Applies a program's `refusals` to one run, and notes what to try next if that run raises.

    A kernel or a module gets its operands in their captured dtypes. A question is answered as it was then, while
    the tensor stays float32, so nothing goes unmeasured for the sake of an `assert`.

    - `left_narrow`: the names of the parts that ran as captured.
    - `questions`: those that got another answer than when captured, the latest last.
    """

    def __init__(self, program: Program, recording: Recording, default: AllInFloat32 | None) -> None:
        self._refusals, self._default = program.refusals, default
        self._kernels = kernels_in(recording)
        self._bit_views = _bit_views_in(recording)
        self._writes = KernelWrites(self._kernels)
        self._half = getattr(torch, program.settings.dtype)
        self._names = {part.name for part in self._refusals.conceded if part.kind == "call"}
        self.left_narrow: dict[str, None] = {}
        self.questions: dict[Part, None] = {}
        self._raised: tuple[BaseException | None, list[Part]] = None, []
        self._counts: Counter[Part] = Counter()
        self._misread = WeakIdKeyDictionary()
        self._functions_apart: set[type] = set()
        self._depth_apart = 0

    @property
    def is_apart(self) -> bool:
        """Whether the code that is running now is to be left alone."""
        return self._depth_apart > 0

    def parts_that_raised(self, error: BaseException) -> list[Part]:
        """Those that the exception came out of, the innermost first."""
        last, parts = self._raised
        self._raised = None, []
        return parts if any(link is last for link in frames.causes(error)) else []

    def hook(self, stack: ExitStack, is_active_here: Callable[[], bool]) -> None:
        if self._refusals.as_captured is not None:  # Most code refuses nothing, and need not pay for this.
            super().hook(stack, is_active_here)

        def backward(cls: type, run: Callable[[], Any]) -> Any:
            if not is_active_here() or is_torchs_own(cls):
                return run()
            if cls in self._functions_apart:
                with self.leaving_alone():
                    return run()
            with self._noting(Part("function", qualified(cls))):
                return run()

        hook_backward(stack, backward)

    def call(self, run: Runner, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if self.is_apart:
            return func(*args, **kwargs)
        if self._bit_views and reads_bits(func, args, kwargs):
            args = self._with_captured_bits(args)
        if self._kernels:
            run = partial(self._writes.checked, run)
        if self._refusals.as_captured is None or func in BACKWARD_CALLS:
            return run(func, args, kwargs)
        name = call_name(func)
        if name in _QUESTIONS:
            return self._answer(Part("question", name, line_here()), run(func, args, kwargs), args[0])
        if name == "data_ptr" and args[0] in self._misread:
            raise RuntimeError("a kernel that must have half precision is given the address of a float32 tensor")
        if name in self._names:
            return self.around(Part("call", name, line_here()), run, func, args, kwargs)
        try:
            return run(func, args, kwargs)
        except Exception as error:
            self._note(Part("call", name, line_here()), error)
            raise

    def function(self, run: Runner, func: FunctionApply, args: Args, kwargs: Kwargs) -> Any:
        if self.is_apart:
            self._functions_apart.add(func.cls)
        elif func.__name__ in self._kernels:
            run = partial(self._writes.checked, run)
        return super().function(run, func, args, kwargs)

    def around(self, part: Part, run: Runner, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if self.is_apart:
            return func(*args, **kwargs)
        with self._noting(part):
            if part not in self._refusals.conceded:
                return run(func, args, kwargs)
            self.left_narrow[part.name.rpartition(".")[2] if part.kind != "call" else part.name] = None
            places = self._next_of(part)
            if places is None or len(places) != len(now := _places(args, kwargs)):
                now = _places(args, kwargs)
                places = [place._replace(dtype=self._half) if place.dtype is torch.float32 else place for place in now]
            return self.apart(func, args, kwargs, places)

    def apart(self, func: Any, args: Args, kwargs: Kwargs, places: list[CallPlace]) -> Any:
        """Make a call on operands in these places, and change nothing within it or within its backward."""
        if isinstance(func, FunctionApply):
            self._functions_apart.add(func.cls)
        with self.leaving_alone():
            return called_at(places, func, args, kwargs, self._default)

    def _with_captured_bits(self, args: Args) -> Args:
        """Code that reads the bits of a half-precision tensor must get one."""
        site, (tensor, *rest) = line_here(), args
        with torch_function_off():
            if site not in self._bit_views or tensor.dtype not in (torch.float32, torch.float64):
                return args
            self.left_narrow["view"] = None
            return tensor.to(self._bit_views[site]), *rest

    def _answer(self, question: Part, answer: Any, tensor: torch.Tensor) -> Any:
        then = self._next_of(question)
        if then is None or then == answer:
            return answer
        if question in self._refusals.conceded:
            self._misread[tensor] = True
            return then
        self.questions.pop(question, None)
        self.questions[question] = None
        return answer

    def _next_of(self, part: Part) -> Any:
        """What the part got on the same occasion in the captured run, or else on its last."""
        occasions = (self._refusals.as_captured or {}).get(part)
        self._counts[part] += 1
        return occasions[min(self._counts[part], len(occasions)) - 1] if occasions else None

    @contextmanager
    def leaving_alone(self) -> Iterator[None]:
        self._depth_apart += 1
        try:
            yield
        finally:
            self._depth_apart -= 1

    @contextmanager
    def _noting(self, part: Part) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._note(part, error)
            raise

    def _note(self, part: Part, error: Exception) -> None:
        last, parts = self._raised
        is_same = any(link is last for link in frames.causes(error))
        self._raised = error, [*parts, part] if is_same else [part]


def qualified(cls: type) -> str:
    """A class may be defined anew in each run, so it is known by its name."""
    return f"{cls.__module__}.{cls.__qualname__}"


def _call(func: Any, args: Args, kwargs: Kwargs) -> Any:
    return func(*args, **kwargs)


def _places(args: Args, kwargs: Kwargs) -> list[CallPlace]:
    with torch_function_off():
        return [CallPlace(tensor.device, tensor.dtype) for _, tensor in named_tensors((args, kwargs))]


def _bit_views_in(recording: Recording) -> dict[Site | None, torch.dtype]:
    """The lines that view a half-precision tensor as another dtype, with the dtype that it had."""
    found = {}
    for node in recording.stages["eager"].nodes:
        if node.op == "aten.view.dtype" and node.inputs and node.outputs:
            dtype = node.inputs[0].dtype
            if dtype in HALVES and node.outputs[0].dtype != dtype:
                found[node.call.site] = getattr(torch, dtype)
    return found
