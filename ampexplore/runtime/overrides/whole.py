"""Traces an op as one node. A composite op has no derivative, so its backward differentiates its parts."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from ..internals.amp import is_any_autocast_enabled
from ..internals.dispatcher import DispatchKey, autocast_off, backend_key, below_autograd, has_kernel, kernel_at
from ..internals.fakes import FakeTensorMode, active_fake_mode
from ..internals.modes import TorchDispatchMode, dispatch_modes_off
from ..internals.ops import Args, Kwargs, describe, tensors_among
from ..internals.tensors import are_aliases
from ..internals.trees import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from . import derivatives
from .rules import by_name, device_of

_TRAINING_FLAGS = ("training", "train", "use_input_stats")
_PROBABILITIES = ("dropout_p", "dropout")


class _Passing(threading.local):
    op: Any = None


_passing = _Passing()


def is_passing(op: Any) -> bool:
    """Whether this op is on its way down to the tracer, where nothing may split it."""
    return _passing.op is op


@contextmanager
def _unsplit(op: Any) -> Iterator[None]:
    before, _passing.op = _passing.op, op
    try:
        yield
    finally:
        _passing.op = before


def call(op: Any, stock: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    trains = derivatives.is_needed(args, kwargs)
    _refuse_hidden_writes(op, by_name(op, args, kwargs))
    if not _is_composite(op, device_of(args, kwargs)):
        if not trains:
            return _alone(op, args, kwargs)
        if has_kernel(op.name(), "Autograd"):  # The Python dispatcher may have a decomposition in its place.
            stock = kernel_at(op, DispatchKey.Autograd)
        with _unsplit(op):
            run = partial(stock, *args, **kwargs)
            return derivatives.checked("The graph", run)[0] if describe(op).foreign else run()
    trial = _try_out(op, args, kwargs)
    if trial.returns_operand:  # As dropout does in eval: there is no work to keep.
        return _parts(op, args, kwargs)
    if trains and trial.draws:
        raise RuntimeError(
            f"{op} cannot be preserved in training here: it has no derivative of its own, and it draws random "
            "numbers, so running it again in backward would give wrong gradients. Send it to a custom op with "
            "ampexplore.override, and give that a derivative with torch.library.register_autograd."
        )
    args, kwargs = _cast_as_autocast_would(op, args, kwargs, trial.dtypes)
    if not trains:
        return _alone(op, args, kwargs)
    recipe = _Recipe(op, args, kwargs)
    return recipe.result(_Recomputed.apply(recipe, *recipe.take_operands()))


def _is_composite(op: Any, device: str) -> bool:
    own = (backend_key(device), "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return describe(op).composite and not any(has_kernel(op.name(), key) for key in own)


def _alone(op: Any, args: Args, kwargs: Kwargs) -> Any:
    with below_autograd(), autocast_off(), _unsplit(op):
        return op(*args, **kwargs)


def _parts(op: Any, args: Args, kwargs: Kwargs) -> Any:
    return type(op).decompose(op, *args, **kwargs)


def _is_training(named: Kwargs) -> bool:
    return all(named.get(flag) is not False for flag in _TRAINING_FLAGS)


def _refuse_hidden_writes(op: Any, named: Kwargs) -> None:
    written = [name for _, name in describe(op).quiet_writes if named[name] is not None]
    if written and _is_training(named) and "functional" not in op.name() and "no_training" not in op.name():
        raise RuntimeError(
            f"{op} cannot be preserved here: it updates {' and '.join(written)} without saying so in its schema, "
            "and a compiled graph could drop or repeat the update. Use eval(), or track_running_stats=False, or "
            "ampexplore.override with a custom op that lists them in mutates_args."
        )


class _TrialCall(NamedTuple):
    dtypes: list[torch.dtype]
    returns_operand: bool
    draws: bool


class _Draws(TorchDispatchMode):
    found = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            named = by_name(func, args, kwargs or {})
            self.found |= _is_training(named) and all(named.get(name) != 0 for name in _PROBABILITIES)
        return func(*args, **(kwargs or {}))


def _try_out(op: Any, args: Args, kwargs: Kwargs) -> _TrialCall:
    """Run the stock composite on fake copies, where the tracer does not see it."""
    fake_mode = active_fake_mode() or FakeTensorMode()
    with ExitStack() as stack:
        for context in (dispatch_modes_off(), fake_mode, torch.no_grad()):
            stack.enter_context(context)
        if fake_mode.shape_env:
            stack.enter_context(fake_mode.shape_env.ignore_fresh_unbacked_symbols())
        args, kwargs = tree_map_only(
            torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device=t.device), (args, kwargs)
        )
        results = tensors_among([_parts(op, args, kwargs)])
        operands = tensors_among(args, kwargs.values())
        draws = _Draws()
        with draws, autocast_off():
            _parts(op, *_converted(args, kwargs, torch.float32))
        aliased = any(are_aliases(result, operand) for result in results for operand in operands)
        return _TrialCall([result.dtype for result in results], aliased, draws.found)


def _converted(args: Args, kwargs: Kwargs, dtype: torch.dtype) -> tuple[Args, Kwargs]:
    def convert(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype is not torch.float64 else tensor

    return tree_map_only(torch.Tensor, convert, (args, kwargs))


def _cast_as_autocast_would(op: Any, args: Args, kwargs: Kwargs, dtypes: list[torch.dtype]) -> tuple[Args, Kwargs]:
    """Autocast may cast inside a composite, as in `einsum`. It is off when the graph runs, so cast beforehand."""
    wanted = next((dtype for dtype in dtypes if dtype.is_floating_point), None)
    if wanted is None or not is_any_autocast_enabled():
        return args, kwargs
    try:
        with autocast_off():
            is_same = _try_out(op, args, kwargs).dtypes == dtypes
    except RuntimeError:  # Its operands have dtypes that only autocast reconciles.
        is_same = False
    return (args, kwargs) if is_same else _converted(args, kwargs, wanted)


class _Recipe:
    """A call with its tensors taken out, since autograd wants them flat."""

    def __init__(self, op: Any, args: Args, kwargs: Kwargs) -> None:
        self.op = op
        self._leaves, self._layout = tree_flatten((args, kwargs))
        self._places = [index for index, leaf in enumerate(self._leaves) if isinstance(leaf, torch.Tensor)]
        self.result_layout: Any = None

    def take_operands(self) -> list[torch.Tensor]:
        operands = [self._leaves[place] for place in self._places]
        self._leaves = self._filled([None] * len(operands))
        return operands

    def arguments(self, operands: Any) -> Any:
        return tree_unflatten(self._filled(operands), self._layout)

    def result(self, leaves: Any) -> Any:
        return tree_unflatten(leaves, self.result_layout)

    def _filled(self, operands: Any) -> list[Any]:
        given = dict(zip(self._places, operands, strict=True))
        return [given.get(index, leaf) for index, leaf in enumerate(self._leaves)]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: _Recipe, *operands: torch.Tensor) -> Any:
        ctx.recipe = recipe
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        results, recipe.result_layout = tree_flatten(_alone(recipe.op, *recipe.arguments(operands)))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        recipe, needs = ctx.recipe, ctx.needs_input_grad[1:]
        with torch.enable_grad(), autocast_off():
            operands = [t.detach().requires_grad_(need) for t, need in zip(ctx.saved_tensors, needs, strict=True)]
            results = tree_leaves(_parts(recipe.op, *recipe.arguments(operands)))
        pairs = [(r, g) for r, g in zip(results, gradients, strict=True) if g is not None and r.requires_grad]
        wanted = [tensor for tensor in operands if tensor.requires_grad]
        roots, seeds = [root for root, _ in pairs], [seed for _, seed in pairs]
        found = iter(torch.autograd.grad(roots, wanted, seeds, allow_unused=True) if pairs else [None] * len(wanted))
        return None, *(next(found) if need else None for need in needs)
