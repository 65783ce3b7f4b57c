"""A stage as the calls that the user wrote, in terms that do not depend on how each was split into ops."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from ...model.diff import Behaviour
from ...model.dtypes import bits, is_float
from ...model.graph import GRADIENT_STORE, GRADIENT_SUM, Call, Node, Value, principal
from ...model.recording import Recording

_BOOKKEEPING = (GRADIENT_SUM, GRADIENT_STORE)
_ASKED_BY_AUTOCAST = ("autocast", "custom_fwd")


@dataclass(eq=False)
class Work:
    """The nodes of one call or, if it has a `forward`, of autograd's backward of that call."""

    run: Works
    nodes: list[Node] = field(default_factory=list)
    forward: Work | None = None

    @cached_property
    def main(self) -> Node:
        return principal(self.nodes)

    @property
    def call(self) -> Call:
        return self.main.call

    @cached_property
    def text(self) -> Hashable:
        """A line is known by its text, since an edit above it, or running its cell again, changes its site.

        None where torch's own module was captured: its ops have only the line that made the capture.
        """
        site, recording = self.call.site, self.run.recording
        return None if site == recording.site else recording.code(site) or site

    @cached_property
    def operands(self) -> list[Value]:
        """What it reads from other calls, before any cast of autocast's: a cached cast may be another call's."""
        own = {node.id for node in self.nodes}
        read = (value for node in self.nodes for value in node.inputs if value.producer not in own)
        return [self.run.uncast(value) for value in read if is_float(value.dtype)]

    @cached_property
    def results(self) -> list[Value]:
        """What later calls read, which leaves out a norm's statistics; else the result of its last op."""
        made = [value for node in self.nodes for value in node.outputs if is_float(value.dtype)]
        if read := [value for value in made if value in self.run.passed_on]:
            return read
        last = next((node for node in reversed(self.nodes) if node.kind != "view"), self.main)
        return [value for value in last.outputs[:1] if is_float(value.dtype)]

    @cached_property
    def dtype(self) -> str | None:
        working = [node for node in self.nodes if node.kind in ("op", "opaque")]
        # A comparison or an argmax computes in the dtype of its operands.
        found = _floats(node.outputs[0] for node in working if node.outputs and node.inputs)
        found = found or _floats(value for node in working if node.outputs for value in (*node.outputs, *node.inputs))
        return found[0] if found else None

    @cached_property
    def precisions(self) -> set[str]:
        """Its dtype, and those that it rounds to. A decomposition shows the upcast that a kernel hides."""
        casts = (node for node in self.nodes if node.kind == "cast" and node.reason not in _ASKED_BY_AUTOCAST)
        ends = (_floats((*node.inputs, *node.outputs)) for node in casts)
        return {self.dtype, *(pair[0] for pair in ends if len(pair) > 1)} if self.dtype else set()

    @cached_property
    def autocasts(self) -> set[tuple[str, str]]:
        """From which dtype to which autocast has cast its operands."""
        read = (value for node in self.nodes for value in node.inputs)
        return {(before, value.dtype) for value in read if (before := self.run.uncast(value).dtype) != value.dtype}

    @cached_property
    def listed(self) -> Node | None:
        """A node that one of autocast's lists has decided."""
        return next((node for node in (self.main, *self.nodes) if node.policy), None)

    @cached_property
    def behaviour(self) -> Behaviour:
        error = self.main.error if self.run.raised_at(self.main) else None
        counts = [value.nonfinite for value in self.results if value.nonfinite is not None]
        return Behaviour(
            self.main.id,
            self.call.site,
            takes=_floats(self.operands),
            dtype=None if error else self.dtype,
            gives=() if error else _floats(self.results),
            autocast=(self.listed or self.main).autocast,
            nonfinite=sum(counts) if counts else None,
            error=error,
        )

    def sources(self) -> Iterator[Work]:
        """The calls whose results it reads, directly or through views and sums of gradients."""
        waiting = [name for node in self.nodes for name in node.reads]
        seen = {node.id for node in self.nodes}
        for name in waiting:
            if name in seen:
                continue
            seen.add(name)
            node = self.run.recording.by_id[name]
            if node in self.run.owner and node.reason != "autocast":
                yield self.run.owner[node]
            else:
                waiting += [node.forward_id] if node.kind == "placeholder" and node.forward_id else node.reads


class Works:
    """`written` are the calls of some stages, without those that only make views."""

    def __init__(self, recording: Recording, nodes: list[Node], failed_id: str | None) -> None:
        self.recording, self._nodes, self._failed_id = recording, nodes, failed_id
        self.position = {node: index for index, node in enumerate(nodes)}
        self.owner: dict[Node, Work] = {}
        self._derived: list[Node] = []
        calls: dict[Call, Work] = {}
        for node in nodes:
            if node.call.site is None or node.kind == "placeholder" or node.call.name in _BOOKKEEPING:
                continue
            if self._is_derived(node):
                self._derived.append(node)
            else:
                calls.setdefault(node.call, Work(self)).nodes.append(node)
        self.written = [work for work in calls.values() if work.main.kind != "view" or work.main.error]
        self.owner.update((node, work) for work in self.written for node in work.nodes)

    def _is_derived(self, node: Node) -> bool:
        """Backward ops are autograd's own, unless they lie in a custom Function's backward."""
        return node.call.phase == "backward" and node.forward_id in self.recording.by_id and node.call.group is None

    def merge(self, works: list[Work]) -> Work:
        """Treat calls that follow each other, and the views between them, as one, as the other side does."""
        own = {node for work in works for node in work.nodes}
        span = self._nodes[self.position[works[0].nodes[0]] : self.position[works[-1].nodes[-1]]]
        own.update(node for node in span if node.kind == "view" and node not in self.owner)
        merged = Work(self, sorted(own, key=self.position.__getitem__))
        self.owner.update(dict.fromkeys(merged.nodes, merged))
        return merged

    def derivatives(self) -> dict[Work, Work]:
        """From each call to its backward. Ask once, after all merging."""
        found: dict[Work, Work] = {}
        for node in self._derived:
            if forward := self.owner.get(self.recording.by_id[node.forward_id or ""]):
                self.owner[node] = found.setdefault(forward, Work(self, forward=forward))
                self.owner[node].nodes.append(node)
        return found

    @cached_property
    def passed_on(self) -> set[Value]:
        """The values that another call of the same phase reads."""
        passed = set()
        for node in self.position:
            for value in node.inputs:
                maker = self.recording.by_id.get(value.producer or "")
                if maker and maker.call.phase == node.call.phase and maker.reason != "autocast":
                    passed |= {value} if self.owner.get(maker) is not self.owner.get(node) else set()
        return passed

    def uncast(self, value: Value) -> Value:
        """The value before autocast's cast, if it comes from one."""
        earlier = value
        while (node := self.recording.by_id.get(earlier.producer or "")) and len(node.inputs) == 1:
            if node.kind == "cast" and node.reason == "autocast":
                return node.inputs[0]
            if node.kind != "view":
                break
            earlier = node.inputs[0]
        return value

    def raised_at(self, node: Node) -> bool:
        """An op may also raise an error that the code catches."""
        return node.id == self._failed_id


def _floats(values: Iterable[Value]) -> tuple[str, ...]:
    """Their floating-point dtypes, the narrowest first."""
    return tuple(sorted({value.dtype for value in values if is_float(value.dtype)}, key=lambda d: (bits(d), d)))
