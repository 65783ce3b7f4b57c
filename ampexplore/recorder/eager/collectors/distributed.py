"""Tells what a distributed job adds: its rank, collectives and casts."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch

from ....model.dtypes import is_float
from ....model.graph import Node, Stage, Value, is_collective
from ....runtime.internals import frames, ranks
from ....runtime.internals.ops import Args, Kwargs, Op, tensors_among, tensors_at
from ....runtime.internals.storage import storage_id, storage_of
from .base import Collector, Listener

_COPIES = frozenset("_to_copy copy_ _foreach_copy_ _chunk_cat split_with_sizes_copy".split())


class DistributedCollector(Collector):
    def hook(self, stack: ExitStack) -> None:
        self._collectives: list[Node] = []
        self._refilled: list[Value] = []
        self._note_rank()

    def listener(self, op: Op) -> Listener | None:
        nodes = self.recorder.log.nodes
        if op.collective:
            return lambda at, args, kwargs, result: self._communicated(op, nodes()[at], args, kwargs, result)
        if (op.base in _COPIES or op.name.startswith("fsdp.")) and ranks.in_job():
            return lambda at, args, kwargs, result: self._copied(op, nodes()[at], args, kwargs)
        return None

    def finish(self, stage: Stage) -> None:
        self._note_rank()
        self._name_shards()
        if self._collectives or self._refilled:
            self._correct_ranges(stage)
            self._link_scratch_buffers(stage)
        if self.recording.world_size > 1:
            stage.notes.append(f"This is rank {self.recording.rank} of {self.recording.world_size}.")

    def _note_rank(self) -> None:
        if ranks.in_job():
            self.recording.rank, self.recording.world_size = ranks.position()

    def _communicated(self, op: Op, node: Node, args: Args, kwargs: Kwargs, result: Any) -> None:
        """The data may still be on its way. Waiting for it could hang the job, so its first reader measures it."""
        self._collectives.append(node)
        for tensor in tensors_among([result]) or tensors_at(op.writes, args, kwargs):
            self.recorder.values.written_later(tensor)

    def _copied(self, op: Op, node: Node, args: Args, kwargs: Kwargs) -> None:
        if not _called_by_fsdp():
            self._claim_for_autocast(node, args)
            return
        written = tensors_at(op.writes, args, kwargs)
        operands = zip(tensors_among(args, kwargs.values()), node.inputs, strict=False)
        targets = [value for tensor, value in operands if any(tensor is other for other in written)]
        if op.base == "split_with_sizes_copy":
            self._refilled += targets
        before = {value.dtype for value in node.inputs if value not in targets and is_float(value.dtype)}
        if node.outputs and before - {node.outputs[0].dtype}:
            node.reason = "fsdp"

    def _claim_for_autocast(self, node: Node, args: Args) -> None:
        """Autocast knows the DTensor that it casts, and the recorder sees the local tensor."""
        listed = self.recorder.kernels.running.listed
        if listed and node.reason is None and node.short_op == "_to_copy":
            whole = next((tensor for tensor in listed.uncast if ranks.local(tensor) is args[0]), None)
            if whole is not None and listed.claims_cast(whole, getattr(torch, node.outputs[0].dtype)):
                node.reason = "autocast"

    def _correct_ranges(self, stage: Stage) -> None:
        """Memory that is measured before it has been filled holds noise, NaNs included."""
        by_id = {node.id: node for node in stage.nodes}

        def views_behind(value: Value) -> Iterator[Value]:
            yield value
            maker = by_id.get(value.producer or "")
            if maker and maker.kind == "view" and maker.inputs:
                yield from views_behind(maker.inputs[0])
            elif maker and len(maker.after) == 1 and by_id[maker.after[0]].outputs:  # A custom Function's boundary.
                yield from views_behind(by_id[maker.after[0]].outputs[0])

        for target in self._refilled:  # FSDP allocates its full parameters anew, with no op.
            for value in views_behind(target):
                _set_range(value, None)
        for node in self._collectives:
            for value in node.outputs:
                _set_range(value, None)
            for value in node.inputs:
                if value.nonfinite is None:
                    value.nonfinite = _nonfinite_in_parts(value, by_id) or None
        collectives = {node.id: node for node in self._collectives}
        for node in stage.nodes:
            if ".wait_tensor." in node.op and node.outputs:
                for value in views_behind(node.inputs[0]):
                    _set_range(value, node.outputs[0] if value.numel == node.outputs[0].numel else None)
            for value in node.inputs:
                results = collectives[value.producer].outputs if value.producer in collectives else []
                if len(results) == 1 and results[0].nonfinite is None and results[0].numel == value.numel:
                    _set_range(results[0], value)

    def _link_scratch_buffers(self, stage: Stage) -> None:
        """Gloo reduces into a buffer of its own, and copies the result out of that."""
        for _, nodes in stage.calls():
            collective = None
            for node in nodes:
                if is_collective(node.op):
                    collective = node
                elif collective:
                    for value in node.inputs:
                        if value.producer is None and not value.name:
                            value.producer = collective.id
                    if node.short_op == "copy_" and node.outputs and node.inputs[0].producer == collective.id:
                        _set_range(node.inputs[0], None)
                        for result in collective.outputs:
                            _set_range(result, node.outputs[0])

    def _name_shards(self) -> None:
        """Ops read a DTensor's local tensor, which goes by the DTensor's name."""
        if "torch.distributed.tensor" not in sys.modules:
            return
        names = {
            storage_id(storage): name
            for tensor, name in self.run.program.names.named()
            if ranks.is_dtensor(tensor) and (storage := storage_of(ranks.local(tensor))) is not None
        }
        for ref, value in self.recorder.values.outside if names else ():
            if not value.name and (tensor := ref()) is not None and (storage := storage_of(tensor)) is not None:
                value.name, value.role = names.get(storage_id(storage), ("", ""))


def _set_range(value: Value, source: Value | None) -> None:
    for field in ("low", "high", "nonfinite", "typical"):
        setattr(value, field, source and getattr(source, field))


def _nonfinite_in_parts(buffer: Value, by_id: dict[str, Node]) -> int:
    """A new bucket is filled part by part, and is never measured whole before it is sent."""
    count, queue, seen = 0, [buffer.producer], set()
    for node_id in queue:
        if node_id and node_id not in seen and not is_collective((writer := by_id[node_id]).op):
            seen.add(node_id)
            count += sum(part.nonfinite or 0 for part in writer.outputs)
            is_measured = any(part.nonfinite is not None for part in writer.outputs)
            queue += [value.producer for value in writer.inputs if value.nonfinite is None or not is_measured]
    return count


def _called_by_fsdp() -> bool:
    """Whether FSDP's own code asked for the running op, as opposed to the model that it wraps."""
    for frame in frames.outward(sys._getframe(1)):
        file = frame.f_code.co_filename
        if frames.in_torch_file(file, "distributed/fsdp/"):
            return True
        if frames.owner(file) in ("user", "library") or frames.in_torch_file(file, "nn/", "autograd/graph.py"):
            return False
    return False
