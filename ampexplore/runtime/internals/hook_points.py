"""All that we patch in torch, and the one way to patch it. docs/internals/patches-to-torch.md says why each is needed.

Features subscribe to a target, and may come and go in any order. The latest is outermost, and the original is
put back when the last has left. Targets are looked up on use, so that a missing one fails only its own feature.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ClassMethodDescriptorType
from typing import Any

from .compat import never_compile
from .lookup import find

# Each owner's attributes. "*" stands for the public ones that emulation/runtime.py lists.
TARGETS = {
    "concurrent.futures.Future": "result",
    "concurrent.futures.ThreadPoolExecutor": "submit",
    "threading.Thread": "join",
    "torch": "Generator clear_autocast_cache compile finfo",
    "torch.Tensor": "backward record_stream",
    "torch._C.ScriptFunction": "__call__",
    "torch._C.ScriptMethod": "__call__",
    "torch._dynamo.compiled_autograd": "COMPILE_COUNTER",
    "torch._dynamo.eval_frame": "_callback_from_stance _is_skip_guard_eval_unsafe_stance",
    "torch._dynamo.output_graph": "uninteresting_files",
    "torch._dynamo.output_graph.OutputGraph": "call_user_compiler",
    "torch._dynamo.output_graph.SubgraphTracer": "create_node",
    "torch._dynamo.pgo": "_CODE_STATE",
    "torch._dynamo.symbolic_convert.InstructionTranslatorBase": "log_graph_break",
    "torch._dynamo.trace_rules.get_tensor_method": "cache_clear",
    "torch._dynamo.trace_rules.get_torch_obj_rule_map": "cache_clear",
    "torch._dynamo.variables.torch_function.SymbolicTorchFunctionState": "in_torch_function_mode",
    "torch._inductor.output_code.CompiledFxGraph": "__call__",
    "torch._ops.OpOverload": "decompose",
    "torch._subclasses.functional_tensor.FunctionalTensorMode": "__torch_dispatch__",
    "torch.amp.GradScaler": "__init__ get_scale is_enabled load_state_dict scale state_dict step unscale_ update",
    "torch.amp.autocast_mode": "_cast",
    "torch.autocast": "__enter__ __exit__ __init__",
    "torch.autograd": "_engine_run_backward",
    "torch.autograd.Function": "apply",
    "torch.autograd.function.BackwardCFunction": "apply apply_boxed",
    "torch.autograd.function.FunctionMeta": "__getattribute__",
    "torch.autograd.function._SingleLevelFunction": "apply",
    "torch.autograd.graph": "disable_saved_tensors_hooks",
    "torch.autograd.graph.saved_tensors_hooks": "__enter__",
    "torch.cuda.CUDAGraph": "replay",
    "torch.cuda.nvtx": "mark range_pop range_push",
    "torch.distributed": "barrier init_process_group new_group",
    "torch.distributions.Distribution": "_validate_args",
    "torch.fx.Node": "replace_all_uses_with",
    "torch.fx.experimental.proxy_tensor": "maybe_handle_decomp",
    "torch.inference_mode": "__enter__ __exit__",
    "torch.nn.Module": "__call__ __init__ zero_grad",
    "torch.nn.parallel.DistributedDataParallel": "__init__ forward",
    "torch.optim.Optimizer": "__init__ step zero_grad",
    "torch.optim.lr_scheduler.LRScheduler": "__init__ step",
    "torch.overrides": "has_torch_function",
    "torch.serialization": "default_restore_location",
    "torch.utils._device.DeviceContext": "__init__",
    "torch.utils.checkpoint": "_infer_device_type get_device_states",
    "torch.version": "__getattr__ cuda",
    **dict.fromkeys("torch.accelerator torch.cuda torch.cuda.random torch.mps torch.xpu torch.xpu.random".split(), "*"),
}
# The functions of torch that we know on the stack by their names.
MODULE_FRAME, COMPILED_FRAME, AUTOCAST_FRAME = "_call_impl", "compile_wrapper", "decorate_autocast"
CUSTOM_FWD_FRAME, CUSTOM_BWD_FRAME = "decorate_fwd", "decorate_bwd"

ABSENT: Any = object()
Function = Callable[..., Any]

# For each patched attribute: what its owner held, what a lookup found, and the subscribers from the first on.
_points: dict[tuple[Any, str], tuple[Any, Any, dict[object, Function]]] = {}
_lock = threading.RLock()


def hook(stack: ExitStack, target: str, on: Any = None) -> Callable[[Function], Function]:
    """Decorates a function to be called in the target's place, with what it replaces as its first argument."""

    def subscribe(function: Function) -> Function:
        wrap(stack, target, functools.partial(_through, function), on)
        return function

    return subscribe


def replace(stack: ExitStack, target: str, value: Any) -> None:
    wrap(stack, target, lambda _: value)


def wrap(stack: ExitStack, target: str, wrapper: Function, on: Any = None) -> None:
    """Until `stack` closes, the target is `wrapper(what it was)`. It is called again when subscribers change.

    `on` is a subclass or an instance to patch in place of the target's owner.
    """
    path, _, name = target.rpartition(".")
    if not {name, "*"} & {*TARGETS.get(path, "").split()}:
        raise KeyError(f"{target} is not in hook_points.TARGETS.")
    owner = find(path) if on is None else on
    if name != "__getattr__":
        getattr(owner, name)  # Raises if this torch lacks it.
    stack.enter_context(_subscribed(owner, name, wrapper))


def hook_overrides(stack: ExitStack, target: str, function: Function) -> None:
    """Hook a method in its class and in each subclass that overrides it, even one that is defined later."""
    path, _, name = target.rpartition(".")
    base, covered = find(path), set[type]()
    own = stack.enter_context(ExitStack())  # Late subscriptions end together with the first.

    def cover() -> None:
        for kind in {base, *subclasses(base)} - covered:
            covered.add(kind)
            if name in vars(kind):
                hook(own, target, on=kind)(function)

    @hook(own, f"{path}.__init__")
    def init(stock: Function, /, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        cover()

    cover()


def subclasses(parent: Any) -> set[Any]:
    return {kind for child in parent.__subclasses__() for kind in (child, *subclasses(child))}


def patched(owner: Any, name: str, value: Any) -> Any:
    """A context manager for an object that is no part of torch's API, such as a logger or a user's class."""
    return _subscribed(owner, name, lambda _: value)


def refill(table: Any, before: Any) -> Any:
    """Put back the contents of a dict or a set that others refer to."""
    table.clear()
    table.update(before)
    return table


def refill_on_close(stack: ExitStack, table: Any) -> None:
    """When `stack` closes, put back what a dict or a set holds now."""
    stack.callback(refill, table, table.copy())


@contextmanager
def _subscribed(owner: Any, name: str, wrapper: Function) -> Iterator[None]:
    key = object()
    try:
        with _lock:
            if (owner, name) not in _points:
                look_up = inspect.getattr_static if isinstance(owner, type) else getattr
                _points[owner, name] = vars(owner).get(name, ABSENT), look_up(owner, name, None), {}
            _points[owner, name][2][key] = wrapper
            _rebuild(owner, name)
        yield
    finally:
        with _lock:
            del _points[owner, name][2][key]
            _rebuild(owner, name)


def _rebuild(owner: Any, name: str) -> None:
    held, value, wrappers = _points[owner, name]
    for wrapper in wrappers.values():
        value = wrapper(value)
    if not wrappers:
        value = held
        del _points[owner, name]
    if value is not ABSENT:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


def _through(function: Function, stock: Any) -> Any:
    if isinstance(stock, (classmethod, ClassMethodDescriptorType)):  # Both take the class as their first argument.
        unbound = getattr(stock, "__func__", stock)
        return classmethod(lambda *args, **kwargs: function(unbound, *args, **kwargs))

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(stock, *args, **kwargs)

    never_compile(call, nor_its_callees=False)  # All hooks share this code, and so would share dynamo's cache.
    return call
