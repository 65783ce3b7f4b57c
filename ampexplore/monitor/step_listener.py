"""What a `StepFinder` tells of a script's steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .whole_calls import Served


class Listener:
    """The events of a training step, in the order in which they come, and then those of a call without gradients.

    They come from outside any module or backward pass, unless they say otherwise.
    """

    def start(self) -> None:
        """A training step begins."""

    def before_call(self, model: Any) -> bool:
        """A model is about to be called, or with None a region to open. Return True after patching torch.

        The finder then makes the call anew, so that it meets the new patches, and tells of it once more.
        """
        return False

    def backward(self, run: Callable[[], Any], roots: Any, accumulates: bool) -> Any:
        """Run the autograd engine with `run`. This may be within a module, or within another backward pass.

        `accumulates`: the gradients go into `.grad`. They do not in `torch.autograd.grad`.
        """
        return run()

    def before_update(self, stepper: Any) -> None:
        """An optimizer or a scaler is about to step."""

    def after_update(self, stepped: list[Any]) -> None:
        """It has returned, and these optimizers have stepped. There are none if the update was skipped."""

    def start_tail(self) -> None:
        """Every optimizer has had its turn. What follows, up to the next call of a model, still belongs to the step."""

    def stop(self) -> None:
        """The step has ended."""

    def serve(self, call: Served) -> Any:
        """Make a call without gradients that is a step by itself, and return its result."""
        return call.run()

    def after_inner_call(self, output: Any) -> None:
        """Within such a call of `generate`, the model has returned."""
