"""A step of the user's loop as the list of its outermost calls, which can be made again."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..runtime.internals.ops import tensors_among
from ..runtime.internals.structures import all_tensors, map_tensors, named_tensors
from ..runtime.program.global_state import GlobalState
from .rewind import Rewind

Kind = Literal["function", "module", "backward", "region", "update"]
_MOST_LOOSE = 32


class Slot:
    """Stands for a tensor that an earlier call of the tape gave. `is_from_model`: it depends on a model's output.

    A scalar with a gradient has the `lines` that made it, and the `terms` that it was made of, which are such scalars.
    """

    __slots__ = ("is_from_model", "lines", "terms")

    def __init__(self, is_from_model: bool = True) -> None:
        self.is_from_model = is_from_model
        self.lines: tuple[Frame, ...] = ()
        self.terms: list[Slot] = []

    def with_terms(self) -> set[Slot]:
        found, waiting = set(), [self]
        while waiting:
            if (slot := waiting.pop()) not in found:
                found.add(slot)
                waiting += slot.terms
        return found


class Frame(NamedTuple):
    file: str
    line: int
    name: str


@dataclass(slots=True, eq=False)
class Statement:
    """One run of an assignment or a return of the user's, with the variables that it reads. `last` is its last call."""

    file: str
    index: int
    variables: dict[str, Any]
    globals: dict[str, Any]
    last: Entry | None = None
    is_plain: bool = True  # It has its line to itself, and no call of backward or of an optimizer.


@dataclass(slots=True, eq=False)
class Entry:
    """One call. `made` has a slot for each tensor that it gave, and `frames` the lines it came from, innermost first.

    A module's call has the `random` state. It and a backward pass have the `attributes` of modules, such as `training`.
    """

    kind: Kind
    fn: Callable[..., Any]
    arguments: Any
    frames: tuple[Frame, ...] = ()
    grad_enabled: bool = True
    in_inference: bool = False
    statement: Statement | None = None
    random: GlobalState | None = None
    attributes: list[tuple[nn.Module, dict[str, Any]]] = field(default_factory=list)
    made: list[Slot | None] = field(default_factory=list)


def given_by(kind: Kind, result: Any, arguments: Any) -> list[torch.Tensor]:
    """A module may also leave its results in an argument, as in a cache."""
    found = all_tensors((result, arguments)) if kind == "module" else named_tensors(result)
    return [tensor for _, tensor in found]


class Tape:
    """The `entries` of a step, and what they tell of its losses.

    `problem` says why the step cannot run again. A tape that `lasts` can do so after training has moved on.

    - `losses`: what each backward pass started from, before any scaler, as slots and as they were.
    - `outputs`: the same for the results of the last module with weights before each such pass, or at the end.
    - `scale`: what the loop has multiplied its latest loss by, without a GradScaler.
    - `loose`: the scalars with gradients that the loop has made since it called a model, and not yet run backward from.
      Any of them may be a loss that it has dropped. `tested` are those that it has tested for inf or NaN.
    - `open_models`: the ids of the modules with weights that have run with gradients since the last backward pass.
    - `tested_output`: the last tensor from a model that the loop has tested since then.
    - `has_read_number`: the loop has read a number since then, as a guard must.
    - `has_edits`: the loop has written into a tensor since the last backward pass, as clipping does. `late_numbers` are
      the last scalars that it has made since. `has_written_weights`: some write was to a weight.
    """

    def __init__(self, device: str, lasts: bool, rewind: Rewind) -> None:
        self.device, self.lasts, self.rewind = device, lasts, rewind
        self.start = GlobalState(device)
        self.entries: list[Entry] = []
        self.problem = ""
        self.listings: dict[str, Any] = {}  # The statements of each file that calls came from.
        self.losses: list[tuple[Slot, torch.Tensor]] = []
        self.outputs: list[tuple[Any, Any]] = []
        self.scale = 1.0
        self.loose: deque[tuple[Slot, torch.Tensor]] = deque(maxlen=_MOST_LOOSE)
        self.tested: list[tuple[Slot, torch.Tensor]] = []
        self.open_models: set[int] = set()
        self.tested_output: tuple[Slot, torch.Tensor] | None = None
        self.has_read_number = False
        self.has_edits = self.has_written_weights = False
        self.late_numbers: deque[torch.Tensor] = deque(maxlen=_MOST_LOOSE)
        self.model_calls = 0
        self.judged_up_to = 0  # The entries that a dropped loss may need.
        self._has_open_output = False
        self._slots = WeakIdKeyDictionary()
        self._unscaled: dict[Slot, tuple[Slot, torch.Tensor, float]] = {}

    def template(self, thing: Any, objects: int = 3, meets: bool = True) -> Any:
        """A copy of its containers as they are now, with a slot for each tensor that the tape has made."""
        change = self._slot_or_outside if meets else lambda tensor: self._slots.get(tensor, tensor)
        return map_tensors(change, thing, objects, must_copy=lambda _: True)

    def discard(self) -> None:
        """Let go of the batch at once. A statement and its last call refer to each other."""
        for entry in self.entries:
            entry.statement = None
        self.entries.clear()

    def keep_only_forward(self) -> None:
        self.entries = list(takewhile(lambda entry: entry.kind != "backward", self.entries))

    def is_outside(self, tensor: torch.Tensor) -> bool:
        return tensor not in self._slots

    def note_result(self, entry: Entry, result: Any, arguments: Any) -> None:
        """Give a slot to each tensor that a call has made."""
        own = len(given_by(entry.kind, result, ()))
        operands = list(map(self.slot_of, tensors_among(arguments[0], arguments[1].values())))
        is_from_model = entry.kind == "module" or any(slot and slot.is_from_model for slot in operands)
        for index, tensor in enumerate(given_by(entry.kind, result, arguments)):
            is_new = index < own or (self.is_outside(tensor) and not self.rewind.knows(tensor))
            entry.made.append(Slot(is_from_model) if is_new else None)
            if is_new:
                self._slots[tensor] = slot = entry.made[-1]
                if slot and tensor.numel() == 1:
                    self._note_scalar(entry, slot, tensor, operands)

    def _note_scalar(self, entry: Entry, slot: Slot, scalar: torch.Tensor, operands: list[Slot | None]) -> None:
        if scalar.requires_grad:
            slot.lines, slot.terms = entry.frames, [operand for operand in operands if operand and operand.lines]
            if self.open_models:
                self.loose.append((slot, scalar.detach()))
        elif self.losses and not self.open_models and scalar.is_floating_point():
            self.late_numbers.append(scalar)

    def note_write(self, targets: Sequence[torch.Tensor]) -> None:
        """Tell the rewind of a write that is about to come, and note whether it follows backward."""
        self.rewind.before_write(targets, has_unjudged_loss=bool(self.loose))
        if targets and not self.open_models:
            self.has_edits = True
            self.has_written_weights |= bool(self.losses) and any(isinstance(x, nn.Parameter) for x in targets)

    def note_model(self, model: Any) -> None:
        self.model_calls += 1
        if torch.is_grad_enabled():
            self.open_models.add(id(model))

    def note_test(self, tensor: torch.Tensor) -> None:
        """Note that the loop tests this tensor for inf or NaN."""
        slot = self.slot_of(tensor)
        if slot and any(slot is other for other, _ in self.loose):
            self.tested = [*self.tested[-_MOST_LOOSE:], (slot, tensor.detach())]
        elif slot and slot.is_from_model:
            self.tested_output = slot, tensor.detach()

    def add_dropped_loss(self, slot: Slot, loss: torch.Tensor) -> None:
        """Have a replay give this loss too, although no backward pass starts from it."""
        if all(other is not slot for other, _ in self.losses):
            self.losses.append((slot, loss))
            self.judged_up_to = len(self.entries)

    def forget_forward(self) -> None:
        """Close the forward pass, which has had its backward or has been dropped."""
        self.loose.clear()
        self.open_models.clear()
        self.tested_output = None
        self.has_read_number = False

    def note_output(self, output: Any) -> None:
        tensors = dict(named_tensors(output, "output"))
        kept = {name: tensor.detach() for name, tensor in tensors.items()} if self.lasts else {}
        self.outputs[len(self.outputs) - self._has_open_output :] = [(self.template(tensors), kept)]
        self._has_open_output = True

    def note_scaling(self, loss: Any, slot: Slot | None, scaled: Any, by_hand: float = 1.0) -> None:
        """Note that `scaled` is the loss times a scale, so that the loss itself is what is judged."""
        if slot and (scaled_slot := self.slot_of(scaled)):
            self._unscaled[scaled_slot] = slot, loss.detach(), by_hand
            if self.loose and self.loose[-1][0] is scaled_slot:
                self.loose.pop()

    def slot_of(self, tensor: Any) -> Slot | None:
        return self._slots.get(tensor) if isinstance(tensor, torch.Tensor) else None

    def note_backward(self, roots: list[torch.Tensor]) -> None:
        """Note the losses that a backward pass is about to start from."""
        self._has_open_output = False
        for root in roots:
            if slot := self.slot_of(root):
                slot, loss, self.scale = self._unscaled.get(slot) or (slot, root.detach(), 1.0)
                self.losses.append((slot, loss))
                if slot.is_from_model:  # A guard may put a zero in the loss's place.
                    self.forget_forward()

    def is_scaled(self, root: torch.Tensor) -> bool:
        return self.slot_of(root) in self._unscaled

    def unscaled(self, root: torch.Tensor) -> torch.Tensor:
        found = self._unscaled.get(slot) if (slot := self.slot_of(root)) else None
        return found[1] if found else root.detach()

    @property
    def has_backward(self) -> bool:
        return any(entry.kind == "backward" for entry in self.entries)

    def results(self, recorded: bool) -> dict[str, Any]:
        """What a replay returns: as slots, or as the `recorded` step had it."""
        losses = [pair[recorded] for pair in self.losses]
        found = {"loss": losses[0]} if len(losses) == 1 else {f"loss {n}": one for n, one in enumerate(losses, 1)}
        for number, pair in enumerate(self.outputs, 1):
            suffix = f" of call {number}" * (len(self.outputs) > 1)
            found |= {f"{name}{suffix}".replace("'", ""): tensor for name, tensor in pair[recorded].items()}
        return found

    def _slot_or_outside(self, tensor: torch.Tensor) -> Any:
        if (slot := self._slots.get(tensor)) is not None:
            return slot
        if tensor.grad_fn is not None and (place := self.rewind.attribute_that_holds(tensor)):
            # A module has left it in an attribute, as a router leaves its auxiliary loss.
            slot = self._slots[tensor] = Slot()
            self.entries.append(Entry("function", getattr, (place, {}), made=[slot]))
            return slot
        self.rewind.meet(tensor)
        return tensor
