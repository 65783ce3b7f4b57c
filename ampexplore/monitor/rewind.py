"""What a step of a real loop started from, so that it can run again after the loop has moved on.

The undo journal goes the other way: it takes back a run of our own, and learns what to copy by seeing each op. A real
step runs with no op seen, so a `Rewind` must be told what the step is about to use.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ..runtime.internals import ranks
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.modules import own_buffers, own_parameters
from ..runtime.internals.storage import is_dense
from ..runtime.internals.structures import named_tensors
from ..runtime.internals.tensors import gradient_hooks_of, version_of
from ..runtime.program.interrupts import CleanUp
from ..runtime.program.program import Leftovers
from .carried import Carried
from .effects import possible_effect
from .kept_objects import KeptObjects, set_for_now
from .kept_tensors import KeptTensors, WillNotFit, check_room
from .optimizers import holds_optimizer, weights_of, wraps_optimizer
from .unsharded import Unsharded


class Rewind:
    """Notes the state of each module, tensor and object when the step first meets it, and puts that back for a replay.

    One that `lasts` copies as it goes, and stays good after the update. A recorded step has such a one. A watched step
    has the cheap kind, which copies only the buffers, and is good only until a weight changes. If that step becomes
    a suspect and cannot run again at once, `copy_weights` makes it last too.

    - `roots`: the outermost modules that the step has called.
    - `loses_gradients`: something takes them out of `.grad` during backward.
    - `refusal`: why the weights or their state could not be kept, or "".
    - `may_gather`: the other ranks would join in gathering a sharded model. `unsharded`: the weights that this gave.
    """

    def __init__(self, lasts: bool, carried: Carried | None = None) -> None:
        self.roots: list[nn.Module] = []
        self.loses_gradients = False
        self.refusal = ""
        self.may_gather = True
        self.unsharded: Unsharded | None = None
        self._lasts = lasts
        self._carried = carried or Carried()
        self._tensors = KeptTensors()
        self._objects = KeptObjects()
        self._parts: dict[int, nn.Module] = {}  # The roots, and all modules within them.
        self._code: dict[int, Any] = {}

    # What the step is about to use.

    def meet(self, tensor: torch.Tensor) -> None:
        """Note a tensor from outside the step: a weight, or a part of the batch."""
        if self._tensors.knows(tensor) or nn.parameter.is_lazy(tensor):
            return
        self._tensors.meet(tensor, self._lasts)
        if tensor.is_leaf and tensor.requires_grad:
            for hook in gradient_hooks_of(tensor):
                self.meet_code(hook)

    def meet_module(self, root: nn.Module) -> list[nn.Module]:
        """Note a module's weights, attributes and variables, copy its buffers, and return it with all its parts."""
        parts = list(root.modules())
        new = [part for part in parts if id(part) not in self._parts]
        if not new:
            return parts
        self._parts |= {id(part): part for part in new}
        self.roots.append(root)
        self.meet_code(root)
        for part in new:
            self._objects.keep_attributes(part)
            self._copy_buffers(part)
        for part in new:
            for weight in own_parameters(part).values():
                if weight is not None:
                    self.meet(weight)
        return parts

    def meet_code(self, code: Any) -> None:
        """Note the variables that a module or a function can reach."""
        if id(code) not in self._code:
            self._code[id(code)] = code
            self._objects.keep_variables(self._carried.reach(code))

    def meet_generators(self, things: Iterable[Any]) -> None:
        """Note the state of the random generators among these."""
        self._objects.keep_generators(things)

    def meet_amp_object(self, thing: Any) -> None:
        """Note the state of a scaler or an autocast region."""
        self._objects.keep_amp_object(thing)

    def _copy_buffers(self, module: nn.Module) -> None:
        """Forward may write them, so they are copied at every step."""
        for buffer in own_buffers(module).values():
            if buffer is None or nn.parameter.is_lazy(buffer) or not is_dense(buffer) or buffer.is_inference():
                continue
            if not self._tensors.has_copy(buffer):
                self._tensors.add_copy(buffer, self._carried.copy_of(buffer))

    # What is about to change.

    def before_write(self, targets: Iterable[torch.Tensor], has_unjudged_loss: bool) -> None:
        """Copy what a call of the loop is about to write, if a replay may yet need it."""
        if self._lasts:
            self._tensors.copy_memory_of(targets)
        elif has_unjudged_loss:
            self._tensors.copy(target for target in targets if isinstance(target, nn.Parameter))

    def before_step(self, optimizer: Any) -> None:
        """If this lasts, copy the weights and state of an optimizer that is about to step, or raise `WillNotFit`."""
        if not self._lasts or self._objects.has_optimizer(optimizer):
            return
        if self.gather() or self.obstacle():  # No replay will take this update.
            return
        weights = weights_of(optimizer)
        check_room([*weights, *_state_of(optimizer)])
        self._tensors.copy(weights)
        self._objects.keep_optimizer(optimizer)

    def note_stepper(self, stepper: Any) -> None:
        """Refuse to run again if what is about to step is a wrapper with weights of its own."""
        if not isinstance(stepper, (torch.optim.Optimizer, torch.amp.GradScaler)) and wraps_optimizer(stepper):
            self.refusal = f"{type(stepper).__name__} updates copies of the weights that it keeps itself"

    def copy_weights(self, further: Iterable[torch.Tensor] = ()) -> None:
        """Copy the batch, the weights and any `further` ones to the host, since the loop is about to change them."""
        if self.unsharded:  # Those are copies already.
            return
        with unobserved():
            for weight in further:
                self.meet(weight)
            try:
                self._tensors.copy_all()
            except WillNotFit as refusal:
                self.refusal = str(refusal)

    def keep_update(self, optimizer: Any) -> None:
        """Copy all that a replay needs to take the optimizer's coming step too."""
        self.copy_weights()
        self._lasts = True
        try:
            with unobserved():
                self.before_step(optimizer)
        except WillNotFit as refusal:
            self.refusal = str(refusal)

    def gather(self) -> bool:
        """If the model is sharded, get its whole weights, and say so. Every rank must call this at the same point."""
        if self.unsharded is None and self.is_sharded():
            if not self.may_gather:
                raise RuntimeError("the model is sharded, and the other ranks do not run under ampexplore")
            self.unsharded = Unsharded(self.modules(), check_room)
        return self.unsharded is not None

    def zero_nonfinite(self) -> None:
        """Have replays start with zero in the place of each inf and NaN of the weights and the optimizers' state."""
        for _, tensor in named_tensors([self._tensors.copies(), self._objects.copies_of_states()]):
            if tensor.is_floating_point():
                tensor.nan_to_num_(0, 0, 0)

    # What it has met.

    def knows(self, tensor: torch.Tensor) -> bool:
        return self._tensors.knows(tensor)

    def weights(self) -> list[torch.Tensor]:
        return self._tensors.weights()

    def modules(self) -> list[nn.Module]:
        return list(self._parts.values())

    def versions(self) -> list[int]:
        """Numbers that change whenever one of the live weights is written."""
        with unobserved():
            return [version_of(weight) for weight in self.weights() if not weight.is_inference()]

    def attribute_that_holds(self, tensor: torch.Tensor) -> tuple[nn.Module, str] | None:
        for part in self._parts.values():
            for name, thing in vars(part).items():
                if thing is tensor:
                    return part, name
        return None

    # Whether the step can run again.

    def is_sharded(self) -> bool:
        return ranks.has_peers() and ranks.is_sharded(self.roots, ())

    def can_be_gathered(self) -> bool:
        return ranks.has_peers() and any(map(ranks.is_fsdp2, self._parts.values()))

    def obstacle(self) -> str:
        """Why this process cannot run the whole step again by itself, now or later. "" if it can."""
        if self.is_sharded():
            return "" if self.unsharded else "the model is sharded, so one rank cannot run it by itself"
        for root in self.roots:
            if holds_optimizer(root):
                return f"{type(root).__name__} keeps the gradients and the loss scale in an optimizer of its own"
        if self.loses_gradients:
            return "hooks take the gradients away during backward"
        return self.refusal

    def can_run_forward(self) -> bool:
        """Whether it has whole weights, so that only backward is in the way. ZeRO-3 leaves empty ones in the model."""
        if self.is_sharded() or self.refusal:
            return False
        return all(weight.numel() for weight in self.weights())

    def harm_to_loop(self) -> str:
        """How a replay would change the training that follows, or "". Such a replay must wait until the loop ends."""
        name = self._objects.stream()
        return f"it may draw from `{name}`, which cannot be put back" if name else ""

    def possible_side_effect(self) -> str:
        """The same, or anything else that a replay might do for good, such as writing a line of a log.

        That is worth the risk for a fault, and not for a step that may be healthy.
        """
        with unobserved():
            return self.harm_to_loop() or possible_effect(list(self._code.values()), self.modules(), self.weights())

    # Running again.

    @contextmanager
    def restored(self, in_place: bool = False) -> Iterator[None]:
        """Within the block the user's own objects are as they were, without gradients; afterwards, as they are now.

        `in_place`: the device has no room for a second set of weights.
        """
        with CleanUp() as stack:
            self._objects.restore_code(stack)
            self._bypass_engines(stack)
            with unobserved():
                self._tensors.restore_values(stack, in_place)
                if not self.unsharded:
                    self._tensors.set_gradients_aside(stack)
                self._objects.restore_torchs_objects(stack)
                if self.unsharded:
                    stack.enter_context(self.unsharded.in_place())
            yield

    def give_gradients(self) -> None:
        """Within `restored`, put back the gradients that the step found."""
        if not self.unsharded:
            with unobserved():
                self._tensors.give_gradients()

    def leftovers(self) -> Leftovers:
        """What may leave the device during a replay, which has gradients and optimizer states of its own."""
        states = [tensor for optimizer in self._objects.optimizers() for tensor in _state_of(optimizer)]
        return Leftovers(states, [] if self.unsharded else self._tensors.leaves())

    def _bypass_engines(self, stack: ExitStack) -> None:
        """Have an engine such as DeepSpeed's only call its model. Its own forward would prepare for a backward."""
        for engine in filter(holds_optimizer, self.roots):
            models = list(engine.children())
            if len(models) == 1:
                set_for_now(stack, vars(engine), "forward", models[0])


def _state_of(optimizer: Any) -> list[torch.Tensor]:
    parts = (part for state in optimizer.state.values() for part in state.values())
    return [part for part in parts if isinstance(part, torch.Tensor)]
