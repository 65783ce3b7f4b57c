"""Notes the autocast regions that the code opens, and the casts that went stale in their cache."""

from __future__ import annotations

import linecache
import re
import sys
import weakref
from contextlib import ExitStack
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from ....model.evidence import Region, StaleCast
from ....model.graph import Node, Site, Stage
from ....model.repair import PASTED_FRAMES
from ....runtime.internals import decorators, frames
from ....runtime.internals.amp import is_enabled
from ....runtime.internals.dispatcher import unobserved
from ....runtime.internals.hook_points import AUTOCAST_FRAME, hook
from ....runtime.stats.ranges import has_plain_values
from .base import Collector
from .events import calling_site


class AutocastCollector(Collector):
    def hook(self, stack: ExitStack) -> None:
        settings, regions = self.recording.settings, self.recording.evidence.regions
        devices = (settings.device, settings.rules, "cpu") if settings.recorded else (settings.device, settings.rules)
        wishes: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        opened: dict[int, list[Region]] = {}
        self._idle: dict[str, Site | None] = {}  # By device, the first region that could not apply to these tensors.
        self._stale: list[tuple[StaleCast, torch.Tensor, torch.Tensor]] = []

        # The constructor turns a region off where its device is missing, and forgets what was asked.
        @hook(stack, "torch.autocast.__init__")
        def init_region(
            init: Any, region: Any, device_type: str, dtype: Any = None, enabled: bool = True, *a: Any, **k: Any
        ) -> None:
            init(region, device_type, dtype, enabled, *a, **k)
            wishes[region] = bool(enabled)

        @hook(stack, "torch.autocast.__enter__")
        def enter_region(enter: Any, region: Any) -> Any:
            if self.recorder.is_active_here() and (site := self._opened_at(sys._getframe(1))):
                enabled = wishes.get(region)
                if enabled is None:
                    enabled = is_enabled(region) or not re.search("enabled|False", linecache.getline(*site))
                regions.append(Region(region.device, enabled, site, len(self.recorder.log)))
                opened.setdefault(id(region), []).append(regions[-1])
                if region.device not in devices:
                    self._idle.setdefault(region.device, self.recorder.calls.written("", None).site)
            return enter(region)

        @hook(stack, "torch.autocast.__exit__")
        def leave_region(leave: Any, region: Any, *exception: Any) -> Any:
            if opened.get(id(region)):
                # The node of a call that raised is added when the run is over.
                opened[id(region)].pop().end_node = None if any(exception) else len(self.recorder.log)
            return leave(region, *exception)

    def _opened_at(self, caller: FrameType) -> Site | None:
        """The `with` or decorator line of a region, unless torch opened it for its own ends."""
        for frame in frames.outward(caller):
            code = frame.f_code
            if code.co_name == AUTOCAST_FRAME:
                return decorators.decorator_line(frame.f_locals["func"], "autocast") or calling_site()
            if code.co_name in PASTED_FRAMES:
                return calling_site()
            if frames.owner(code.co_filename) in ("user", "library"):
                return Site(code.co_filename, frame.f_lineno)
            if frames.owner(code.co_filename) == "torch" and code.co_name not in ("__enter__", "_fn", "inner"):
                return None
        return None

    def on_reuse(self, node: Node, operands: list[torch.Tensor]) -> None:
        """A later write may restore the weight, so it is compared with its cached cast now."""
        values = self.recorder.values
        for tensor, value in zip(operands, node.inputs, strict=False):
            ref, version = self.recorder.cached_weights.get(value.producer or "", (None, None))
            if ref is None or (weight := ref()) is None or weight.shape != tensor.shape or not has_plain_values(weight):
                continue
            if value.producer and values.version(weight) != version:
                with unobserved():
                    fresh = weight.to(tensor.dtype).float()
                    stale = StaleCast(node.id, value.producer, values.last_writer(weight), 0.0)
                    self._stale.append((stale, (fresh - tensor.float()).norm(), fresh.norm()))

    def finish(self, stage: Stage) -> None:
        evidence, actual = self.recording.evidence, self.run.program.settings.device
        for stale, gap, norm in self._stale if not evidence.device_lost else ():
            if distance := float(gap):
                evidence.stale_casts.append(replace(stale, distance=distance / max(float(norm), distance)))
        for device, site in self._idle.items():
            place = f" at {frames.label(site.file)}:{site.line}" if site else ""
            note = f"The autocast region{place} is for {device}, and does nothing to tensors on {actual}."
            can_imitate = actual == "cpu" and device in ("cuda", "xpu", "mps")
            stage.notes.append(f"{note} rules={device!r} imitates that device." if can_imitate else note)
        frames.add_sources({region.site for region in evidence.regions}, self.recording.sources)
