"""How a run changes the weights, the buffers, the optimizers' state and its inputs, on a sample of each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch.optim import optimizer as optimizers

from ..runtime.internals.dispatcher import unobserved
from ..runtime.memory import host
from ..runtime.program.names import Names, named_own_tensors
from ..runtime.stats.ranges import has_plain_values
from ..runtime.stats.sample import spread_sample

_MOST_OF_A_BUFFER = 2**18  # Elements. Of a larger one, only a sample is followed.

Lookup = Callable[[torch.Tensor], torch.Tensor]


class Change(NamedTuple):
    """Of one stored tensor. `step` is what was added to its sampled elements, in float64 on the host.

    - `rounding`: the norm of one roundoff of those elements, in the dtype in which they are stored.
    - `weight`: the name of the weight that it is, or that it is the optimizer's state for.
    - `start`: of an input, the elements before the run. Its `step` is then what the run has left there, since an
      argument that is meant for a result may have held anything.
    """

    step: torch.Tensor
    rounding: float
    shape: torch.Size
    weight: str
    start: torch.Tensor | None = None

    def left_out(self) -> Change:
        """The same for a run that does not touch the tensor."""
        return self._replace(step=torch.zeros_like(self.step) if self.start is None else self.start, rounding=0.0)


class Stored(NamedTuple):
    """A tensor that outlasts a run. `is_input`: no module or optimizer holds it."""

    name: str
    tensor: torch.Tensor
    weight: str
    is_input: bool = False


class _StoredSample(NamedTuple):
    elements: torch.Tensor
    shape: torch.Size
    weight: str


class Changes:
    """Made before the run. A tensor is known by its name, since the code may put another in its place.

    `first_values` gives the values that the run starts from in a tensor's place.
    """

    def __init__(self, stack: ExitStack, names: Names, first_values: Lookup) -> None:
        self._names, self._optimizers = names, dict[int, Any]()
        self._inputs = in_inputs(names)
        self._before = _samples([*in_modules(names), *self._inputs], first_values)
        stack.callback(optimizers.register_optimizer_step_pre_hook(self._before_step).remove)

    def since(self, current: Lookup, holder: Lookup | None) -> dict[str, Change]:
        """Those that have changed. `current` gives the tensor that the run wrote in one's place.

        With a `holder`, which gives the tensor that has a weight's `grad`, all that is left there is a change too.
        """
        state = [stored for optimizer in self._optimizers.values() for stored in in_optimizer(optimizer, self._names)]
        with unobserved():
            for name, tensor, *_ in in_modules(self._names) if holder else ():
                if holder and tensor.is_leaf and (gradient := holder(tensor).grad) is not None:
                    state.append(Stored(f"{name}.grad", gradient, name))
        samples, found = _samples([*in_modules(self._names), *self._inputs, *state], current), {}
        inputs = {stored.name for stored in self._inputs}
        new_state = {stored.name for stored in state} - self._before.keys()
        host.wait_for_copies()
        with unobserved():
            for name, (elements, shape, weight) in samples.items():
                if name in new_state:
                    before = torch.zeros_like(elements)
                elif name in self._before and self._before[name].shape == shape:
                    before = self._before[name].elements
                else:
                    continue
                if before.shape != elements.shape:
                    continue  # It is made anew in each call, with or without gradients, as a pruned weight is.
                after, before = elements.double(), before.double()
                if torch.equal(after, before):
                    continue
                is_same = (after == before) | (after.isnan() & before.isnan())
                if not is_same.all():
                    rounding = float(after.nan_to_num(0, 0, 0).norm()) * torch.finfo(elements.dtype).eps / 2
                    if name in inputs:
                        found[name] = Change(after, 0.0, shape, weight, start=before)
                    else:
                        found[name] = Change((after - before).masked_fill_(is_same, 0), rounding, shape, weight)
        return found

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if id(optimizer) not in self._optimizers:
            self._optimizers[id(optimizer)] = optimizer
            self._before = _samples(in_optimizer(optimizer, self._names), lambda tensor: tensor) | self._before


def in_modules(names: Names) -> Iterator[Stored]:
    for module, path in names.named_modules():
        for own_name, tensor in named_own_tensors(module):
            name = f"{path}.{own_name}".lstrip(".")
            yield Stored(name, tensor, name)


def in_inputs(names: Names) -> list[Stored]:
    """The tensors among the arguments, and those that the code names, which no module holds."""
    taken = {stored.name for stored in in_modules(names)}
    found: dict[int, Stored] = {}
    for _, tensor in names.tensors():
        name, role = names.of(tensor)
        if role == "input" and id(tensor) not in found:
            unique = f"input {name}" if name in taken else name
            taken.add(unique)
            found[id(tensor)] = Stored(unique, tensor, unique, is_input=True)
    return list(found.values())


def in_optimizer(optimizer: Any, names: Names) -> Iterator[Stored]:
    for parameter, state in list(optimizer.state.items()):
        weight = names.of(parameter)[0] if isinstance(parameter, torch.Tensor) else ""
        for key, tensor in state.items() if weight and isinstance(state, dict) else ():
            if isinstance(tensor, torch.Tensor) and key != "step":
                yield Stored(f"{key} of {weight}", tensor, weight)


def _samples(tensors: Iterable[Stored], values_of: Lookup) -> dict[str, _StoredSample]:
    found = {}
    with unobserved():
        for name, tensor, weight, _ in tensors:
            if torch.nn.parameter.is_lazy(tensor) or not tensor.is_floating_point() or tensor.itemsize == 1:
                continue
            if has_plain_values(tensor):
                # A step may write only a few rows of a buffer, as of a queue or a cache, which a sample would miss.
                is_buffer = name == weight and not (tensor.requires_grad or isinstance(tensor, torch.nn.Parameter))
                values = values_of(tensor).detach()
                is_whole = is_buffer and tensor.numel() <= _MOST_OF_A_BUFFER
                elements = values.flatten().clone() if is_whole else spread_sample(values)
                found[name] = _StoredSample(host.sent(elements), tensor.shape, weight)
    return found
