"""Records a part of a real step while it runs, so that nothing has to run twice."""

from __future__ import annotations

import sys
import threading
from contextlib import ExitStack, suppress

import torch

from ..model.recording import Recording, Settings
from ..recorder.eager.recorder import Recorder
from ..runtime.internals import frames
from ..runtime.internals.autograd import in_backward
from ..runtime.internals.hook_points import COMPILED_FRAME
from ..runtime.internals.modes import count_dispatch_modes, top_dispatch_mode
from ..runtime.internals.transforms import are_transforms_active
from ..runtime.program.program import ONE_AT_A_TIME
from . import block
from .whole_calls import before_compiled_code


class Observation:
    """It records from now until `close`, or until compiled code begins, which would give other bits uncompiled."""

    def __init__(self, settings: Settings) -> None:
        self.recording = Recording("", settings, str(torch.__version__))
        self.met_compiled_code = False
        self._thread = threading.get_ident()
        with ExitStack() as stack:
            stack.enter_context(block.observed(self.recording, is_sample=True))
            before_compiled_code(stack, self._make_way)
            self._stack = stack.pop_all()

    def close(self) -> None:
        with suppress(Exception):  # The training must go on. The recording then has no stage.
            self._stack.close()

    def _make_way(self) -> None:
        is_between_ops = isinstance(top_dispatch_mode(), Recorder) and not in_backward()
        if threading.get_ident() == self._thread and is_between_ops:
            self.met_compiled_code = True
            self.close()


def can_observe() -> bool:
    """Not within compiled code, a CUDA graph's capture, a transform, or a mode that may end before ours does."""
    if ONE_AT_A_TIME.locked() or is_in_cuda_graph():
        return False
    if count_dispatch_modes() or are_transforms_active() or in_backward():
        return False
    return all(frame.f_code.co_name != COMPILED_FRAME for frame in frames.outward(sys._getframe()))


def is_in_cuda_graph() -> bool:
    """While a graph is captured, no kernel runs, and waiting for one is an error."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
