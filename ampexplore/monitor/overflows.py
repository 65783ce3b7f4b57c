"""Keeps count of the steps whose gradients overflowed under a loss scale, and tells when that is no search for one."""

from __future__ import annotations

from collections import deque

_MOST_LISTED = 12
_PATIENCE = 10  # A scaler with hysteresis lets a few steps overflow before it lowers its scale.


class Overflows:
    """`count` steps have been excused, and `steps` are the latest of them.

    `in_doubt` counts the steps in a row, up to the latest, that no replay has cleared.
    `has_untried`: there has been such a step at all.
    """

    def __init__(self) -> None:
        self.steps: deque[int] = deque(maxlen=_MOST_LISTED)
        self.count = self.in_doubt = 0
        self.has_untried = False
        self._scale, self._steps_at_scale = 0.0, 0

    def excuse(self, step: int, scale: float, is_cleared: bool) -> None:
        """`is_cleared`: without the scale, a replay of the step was finite."""
        if self.steps and self.steps[-1] == step:
            self.in_doubt = 0 if is_cleared else self.in_doubt
            return
        follows = self.came_before(step)
        self._steps_at_scale = self._steps_at_scale + 1 if follows and scale >= self._scale else 1
        self.in_doubt = 0 if is_cleared else self.in_doubt + 1 if follows else 1
        self._scale, self.count = scale, self.count + 1
        self.steps.append(step)
        self.has_untried |= not is_cleared

    def came_before(self, step: int) -> bool:
        return bool(self.steps) and self.steps[-1] == step - 1

    def note_finite(self, step: int) -> None:
        if self.steps and step > self.steps[-1]:
            self.in_doubt = 0

    def is_stuck(self) -> bool:
        """Whether step after step overflows, and the scale does not fall."""
        return self._steps_at_scale >= _PATIENCE
