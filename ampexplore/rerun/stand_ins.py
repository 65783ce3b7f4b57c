"""The wide tensors that take the places of the user's own for the length of a run."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.modes import dispatch_modes_off
from ..runtime.internals.storage import address_of
from ..runtime.internals.transforms import is_wrapped, transforms_off
from ..runtime.memory import host
from ..runtime.memory.shelf import can_be_shelved

_CPU = torch.device("cpu")
_COPIES_IN_UPDATE = 4  # A weight, Adam's two averages, and its temporaries.


class Widener(Protocol):
    dtype: torch.dtype
    is_reference: bool

    def replaces(self, tensor: torch.Tensor) -> bool:
        """Whether this tensor needs other values or another dtype."""

    def values(self, leaf: torch.Tensor, fetch: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """A new tensor for a leaf that it replaces. `fetch` gives a tensor's values where they are wanted."""


class _CallValues(NamedTuple):
    """The values that were made of a leaf for one call."""

    leaf: weakref.ref[torch.Tensor]
    memory: StorageWeakRef
    stride: tuple[int, ...]


class StandIns:
    """The user's tensors are never written, and get no gradient.

    A stand-in usually lasts for the run. Where stand-ins `are_passing`, a weight's values are made anew for each call,
    and what lasts is its anchor: a leaf of the same shape and of no size, which collects the gradient. Values that are
    written move into the anchor, and last from then on.

    Once they are `on_host`, every tensor of the device has a lasting stand-in there.
    `note_new` is told of each tensor whose memory is allocated here.
    """

    def __init__(self, widener: Widener, are_passing: bool, note_new: Callable[[torch.Tensor], None]) -> None:
        self._widener, self._are_passing, self._note_new = widener, are_passing, note_new
        self.on_host = False
        self._lasting, self._anchors = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._left_on_device = WeakIdKeyDictionary()  # What was lasting before the move to the host.
        self._own, self._with_gradient = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._originals: dict[int, torch.Tensor] = {}
        self._passing: dict[int, _CallValues] = {}
        self._gradients: dict[int, torch.Tensor] = {}  # Those of anchors, on the host, by the id of the original.
        self._fetched: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor to compute with."""
        if (known := self._lasting.get(tensor)) is not None:
            return known
        if self._passes(tensor):
            return self._for_one_call(tensor)
        return self.lasting(tensor)

    def identity_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor to ask for a shape, a dtype or a gradient. It may have no values."""
        if tensor in self._lasting or not self._passes(tensor):
            return self.of(tensor)
        if (anchor := self._anchors.get(tensor)) is None:
            with torch.inference_mode(False), unobserved():
                # Adding -0.0 changes no number, not even a zero's sign.
                nothing = torch.full((), -0.0, dtype=self._widener.dtype, device=tensor.device)
                anchor = self._anchors[tensor] = self._as_leaf(nothing.expand(tensor.shape).detach(), tensor)
        return anchor

    def lasting(self, tensor: torch.Tensor) -> torch.Tensor:
        """The stand-in for the rest of the run."""
        if (known := self._lasting.get(tensor)) is not None:
            return known
        dtype = self._widener.dtype if self._widener.replaces(tensor) else tensor.dtype
        if is_wrapped(tensor):
            wide = tensor.to(_CPU if self.on_host else tensor.device, dtype)
        elif tensor.is_leaf:
            with torch.inference_mode(False), unobserved():
                wide = self._new_leaf(tensor)
        else:
            with _recorded_by_autograd():
                wide = self._left_on_device.get(tensor, tensor).to(_CPU if self.on_host else tensor.device, dtype)
        self._lasting[tensor] = wide
        return wide

    def original(self, leaf: torch.Tensor) -> torch.Tensor:
        """The user's tensor that this one stands in for."""
        return self._originals.get(id(leaf), leaf)

    def current(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor that has the values which the run has left in a tensor of the user's."""
        return self._lasting.get(tensor, self._left_on_device.get(tensor, tensor))

    def is_own(self, tensor: torch.Tensor) -> bool:
        """Whether this is the stand-in of a leaf."""
        return tensor in self._own

    def holds_gradient_of(self, leaf: torch.Tensor) -> bool:
        """Whether this is an anchor whose gradient is too wide for the device, and must go to `hold_gradient`."""
        return self._widener.is_reference and self._anchors.get(self.original(leaf)) is leaf

    def maker_of(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor] | None:
        """If a tensor lies in values that were made for one call, a function that makes it again."""
        passing = self._passing.get(address_of(tensor))
        leaf = passing.leaf() if passing else None
        if leaf is None or tensor.dtype is not self._widener.dtype:
            return None
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: self._widener.values(leaf, torch.Tensor.detach).as_strided(*layout)

    def before_write(self, tensor: torch.Tensor) -> None:
        """Values that were made for one call must last if they are written."""
        passing = self._passing.pop(address_of(tensor), None)
        leaf = passing.leaf() if passing else None
        if passing and leaf is not None and leaf not in self._lasting and not self.on_host:
            anchor = self.identity_of(leaf)
            with torch.inference_mode(False), unobserved():
                anchor.data = anchor.new_empty(0).set_(tensor.untyped_storage(), 0, leaf.shape, passing.stride)
            self._lasting[leaf] = self._anchors.pop(leaf)

    def hold_gradient(self, anchor: torch.Tensor, gradient: torch.Tensor) -> None:
        """Keep an anchor's gradient, which has gone to the host, in case the code asks for it."""
        key = id(self.original(anchor))
        self._gradients[key] = self._gradients[key] + gradient if key in self._gradients else gradient.clone()

    def gradient_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """What the run has left in the `grad` of a tensor of the user's."""
        if id(tensor) in self._gradients:
            return self._gradients[id(tensor)]
        if tensor in self._lasting:  # On the host it has taken the gradient over from the anchor.
            return self._lasting[tensor].grad
        return self._anchors.get(tensor, self.current(tensor)).grad

    def with_gradient(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor whose `grad` to get or set. Until the run has made one, it has what earlier steps left."""
        stand_in = self.identity_of(tensor)
        if tensor.is_leaf and tensor not in self._with_gradient:
            self._with_gradient[tensor] = True
            if stand_in.grad is None and tensor.grad is not None:
                with unobserved():
                    stand_in.grad = tensor.grad.to(stand_in.device, stand_in.dtype, copy=True)
        return stand_in

    def asked_for_gradient(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor whose `grad` to get. A frozen weight needs no new stand-in to say that it has none."""
        is_frozen = tensor.is_leaf and not tensor.requires_grad and tensor.grad is None
        if is_frozen and tensor not in self._lasting and self.gradient_of(tensor) is None:
            return tensor
        return self.with_gradient(tensor)

    def bring_earlier_gradient(self, leaf: torch.Tensor) -> None:
        """Before backward adds to a stand-in's gradient, give it what earlier micro-batches left in the user's."""
        original = self.original(leaf)
        if original is leaf or original in self._with_gradient or original.grad is None:
            return
        if self.holds_gradient_of(leaf):
            self._with_gradient[original] = True
            # It has arrived by the end of backward, which is when the new gradient is added to it.
            self._gradients[id(original)] = host.stored(original.grad.to(leaf.dtype, copy=True))
        else:
            self.with_gradient(original)

    def before_use_of_gradients(self) -> None:
        """Gradients that the device had no room for are clipped and applied where they are."""
        if self._gradients and not self.on_host:
            trained = list(self._originals.values())
            host.check_room(sum(leaf.numel() for leaf in trained) * self._widener.dtype.itemsize * _COPIES_IN_UPDATE)
            self.move_to_host(trained)

    def move_to_host(self, expected: Iterable[torch.Tensor]) -> None:
        """Compute on the host from now on. The `expected` tensors are fetched together, with one wait."""
        self._left_on_device, self._lasting = self._lasting, WeakIdKeyDictionary()
        self.on_host = True
        with unobserved():
            values = [self.current(tensor) for tensor in expected]
            gradients = [tensor.grad for tensor in values if self.is_own(tensor) and tensor.grad is not None]
            for tensor in filter(can_be_shelved, (*values, *gradients)):
                self._fetched[id(tensor)] = tensor, host.stored(tensor.detach())
        host.wait_for_copies()

    def _passes(self, tensor: torch.Tensor) -> bool:
        return self._are_passing and not self.on_host and tensor.is_leaf and tensor.dim() > 1 and can_be_shelved(tensor)

    def _for_one_call(self, leaf: torch.Tensor) -> torch.Tensor:
        anchor = self.identity_of(leaf)
        needs_gradient = torch.is_grad_enabled() and anchor.requires_grad
        with torch.inference_mode(False), unobserved():
            values = self._widener.values(leaf, torch.Tensor.detach)
            memory = StorageWeakRef(values.untyped_storage())
        self._passing[address_of(values)] = _CallValues(weakref.ref(leaf), memory, values.stride())
        self._note_new(values)
        self._own[values] = True
        if needs_gradient:
            with _recorded_by_autograd(), dispatch_modes_off():
                values.add_(anchor)
        return values

    def _new_leaf(self, tensor: torch.Tensor) -> torch.Tensor:
        earlier = self._left_on_device.get(tensor)
        is_replaced = self._widener.replaces(tensor)
        if earlier is not None:
            values = self._fetch(earlier)
        elif is_replaced:
            values = self._widener.values(tensor, self._fetch)
        else:
            values = self._fetch(tensor)
        self._note_new(values)
        if not self.on_host and (anchor := self._anchors.pop(tensor, None)) is not None:
            anchor.data = values
            return anchor
        wide = self._as_leaf(values, tensor)
        gradient = self._gradients.pop(id(tensor), None)
        if gradient is None and self.on_host and (earlier is not None or not is_replaced):
            gradient = (tensor if earlier is None else earlier).grad
        if gradient is not None:
            wide.grad = self._fetch(gradient)
        return wide

    def _as_leaf(self, values: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
        leaf = nn.Parameter(values, requires_grad=False) if isinstance(original, nn.Parameter) else values
        self._own[leaf] = True
        if original.requires_grad:
            self._originals[id(leaf)] = original
        leaf.requires_grad = original.requires_grad  # Within `vmap`, torch refuses the method of this name.
        return leaf

    def _fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self._fetched:
            return self._fetched.pop(id(tensor))[1]
        return tensor.detach().cpu() if self.on_host else tensor.detach()


@contextmanager
def _recorded_by_autograd() -> Iterator[None]:
    """A stand-in outlives the `no_grad` block or the `vmap` that first reads it."""
    with torch.inference_mode(False), torch.enable_grad(), transforms_off():
        yield
