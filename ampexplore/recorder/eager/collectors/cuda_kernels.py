"""Notes what CUDA does beyond dtypes: TF32, float16 accumulation, dropout within fused kernels, and graph replays."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

from ....analysis.words import count
from ....model.graph import Stage
from ....model.op_names import TF32_SETTINGS
from ....runtime.emulation.math_modes import is_on_cuda, math_mode
from ....runtime.internals.hook_points import hook
from ....runtime.internals.ops import Args, Kwargs, Op, schema_of
from ....runtime.internals.tf32 import allows_tf32
from .base import Collector, Listener


class CudaKernelsCollector(Collector):
    def hook(self, stack: ExitStack) -> None:
        @hook(stack, "torch.cuda.CUDAGraph.replay")
        def replay(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = stock(*args, **kwargs)
            self.recording.graph_replays += self.recorder.is_active_here()
            return result

    def listener(self, op: Op) -> Listener | None:
        concerns_it = op.base in TF32_SETTINGS or _is_fused(op)
        return partial(self._note, op) if concerns_it else None

    def _note(self, op: Op, at: int, args: Args, kwargs: Kwargs, result: Any) -> None:
        recording = self.recording
        if (kind := TF32_SETTINGS.get(op.base)) and is_on_cuda(args[0]):
            if mode := math_mode(op, args):
                self.recorder.log.nodes()[at].math_mode = mode
            if kind not in recording.tf32 and allows_tf32(kind):
                recording.tf32 += (kind,)
        if _is_fused(op) and _drops(op, args, kwargs):
            recording.fused_dropout += (f"e{at}",)

    def finish(self, stage: Stage) -> None:
        recording, is_undone = self.recording, not self.run.program.settings.recorded
        if replays := recording.graph_replays:
            stage.notes.append(
                f"The code replayed a CUDA graph {count(replays, 'time')}. A replay calls no ops, so its kernels are "
                "missing here, and a tensor that it wrote may show its earlier range."
                + (" What it wrote was not undone, and each further run writes it again." if is_undone else "")
            )
        dropping = set(recording.fused_dropout)
        if is_undone and any(node.id in dropping and node.short_op == "_cudnn_rnn" for node in stage.nodes):
            stage.notes.append(
                "cuDNN keeps a random state of its own for an RNN's dropout, which cannot be put back. "
                "Later steps draw other masks than they would have without this capture."
            )


def _is_fused(op: Op) -> bool:
    return op.base == "_cudnn_rnn" or (op.base.startswith("_scaled_dot_product") and "backward" not in op.base)


def _drops(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Whether a fused op was asked for dropout."""
    given = dict(zip((slot.name for slot in schema_of(op.overload).arguments), args, strict=False)) | kwargs
    return bool(given.get("dropout_p") or (given.get("dropout") and given.get("train")))
