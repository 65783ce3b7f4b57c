"""Watches the float32 run, and compares each of its calls with the twin on a mixed run's tape."""

from __future__ import annotations

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ..analysis.masks import Masks
from ..model.accuracy import CallSite
from ..recorder.eager.calls import call_name
from ..rerun.plan import Format
from ..rerun.sites import in_backward
from ..rerun.tape import CallTape, TapedCall
from ..rerun.watcher import KernelWatcher, results_of
from ..runtime.internals.compat import HALF_DTYPES
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.modes import torch_function_off
from ..runtime.internals.ops import Args, Kwargs
from ..runtime.stats.distance import Distance, Later, distance, max_abs_later, mismatches_later
from .gradients import GradientRange


class ReferenceRun(KernelWatcher):
    """By site: the `accumulated` error, the `largest` result, and the range of `gradients` that were half.

    `choices`: the sites that turn floats into other integers or booleans than before, with how many elements do.
    The figures are there after `read`.
    """

    def __init__(self, tape: CallTape, masks: Masks) -> None:
        super().__init__(tape.locator)
        self.accumulated: dict[CallSite, Distance] = defaultdict(Distance)
        self.largest: dict[CallSite, float] = defaultdict(float)
        self.gradients: dict[CallSite, GradientRange] = defaultdict(GradientRange)
        self.choices: dict[CallSite, int] = defaultdict(int)
        self._tape, self._masks = tape, masks
        self._half_sites = {
            entry.site
            for entry in tape.entries.values()
            for h in entry.results.values()
            if h.tensor.dtype in HALF_DTYPES
        }
        self._hooks = ExitStack()
        self._sizes: list[tuple[CallSite, Later[float]]] = []
        self._mismatches: list[tuple[CallSite, Later[int]]] = []

    def read(self) -> None:
        """Fetch what was measured, once the run has ended."""
        for site, size in self._sizes:
            self.largest[site] = max(self.largest[site], size())
        for site, mismatches in self._mismatches:
            if count := mismatches():
                self.choices[site] += count
        for gradient in self.gradients.values():
            gradient.read()

    def hook(self, stack: ExitStack) -> None:
        super().hook(stack)
        stack.enter_context(self._hooks)

    def call(self, run: Format, func: Any, args: Args, kwargs: Kwargs) -> Any:
        result = run(func, args, kwargs)
        if self.follows(func):
            if results := results_of(func, args, kwargs, result):
                site, count = self.step(func)
                self._watch_gradients(site, results)
                if twin := self._tape.entries.get((site, count)):
                    with unobserved():
                        self._compare(twin, twin.in_own_form(args, results))
        elif in_backward() and isinstance(result, torch.Tensor) and torch.is_grad_enabled():
            # A reentrant checkpoint builds its graph only now.
            self._watch_gradients(self.locator.locate(call_name(func)).site, [result])
        return result

    def _compare(self, twin: TapedCall, results: list[torch.Tensor]) -> None:
        site, edge = twin.site, self._masks.edge_of_site(twin.site)
        if "empty" in site.call:
            return
        is_decision = any(held.affected and held.tensor.is_floating_point() for held in twin.operands or ())
        for position, held in twin.results.items():
            if position >= len(results) or not held.is_intact:
                continue
            result = results[position]
            if result.is_floating_point() or result.is_complex():
                self._sizes.append((site, max_abs_later(result, edge)))
                if result.is_nested or result.shape == held.tensor.shape:
                    self.accumulated[site] += distance(held.tensor, result, edge)
            elif is_decision:
                self._mismatches.append((site, mismatches_later(held.tensor, result)))

    def _watch_gradients(self, site: CallSite, results: list[torch.Tensor]) -> None:
        if site in self._half_sites:
            with torch_function_off():
                for result in results:
                    if result.requires_grad:
                        self._hooks.callback(result.register_hook(partial(self._note_gradient, site)).remove)

    def _note_gradient(self, site: CallSite, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            with unobserved():
                self.gradients[site].add(gradient)
