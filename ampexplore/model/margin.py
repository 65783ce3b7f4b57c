"""What a fix did beyond the captured step."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(slots=True)
class FixMargin:
    """How the code ran with a fix, on other values.

    - `varied`: what was given other values: "inputs", "embeddings", or nothing if the step has neither.
    - `bears_jitter`: None if jitter breaks the float32 run too.
    - `factor`: the greatest by which they were multiplied, with the fix holding.
    - `fails_at`: the least at which it did not hold. `float32_fails`: there the float32 run broke too.
    - `steps_held` of `steps_tried`: after how many further updates the loss and the gradients were finite.
    """

    varied: list[str] = field(default_factory=list)
    bears_jitter: bool | None = None
    factor: float = 1.0
    fails_at: float | None = None
    float32_fails: bool = False
    steps_held: int = 0
    steps_tried: int = 0

    @property
    def is_enough(self) -> bool:
        """Whether to look no further for a fix with more room, which would as a rule cost more."""
        has_room = self.factor > 1 or self.fails_at is None
        return self.bears_jitter is not False and has_room and self.steps_held == self.steps_tried
