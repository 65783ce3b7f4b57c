"""Decompositions as pandas tables."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import pandas as pd

from ..model.decomposition import Step, Tree
from .decomposition import essential

_STEP_COLUMNS = "level op parent in_dtypes out_dtypes why source phase kind mark via returns".split()


def step_table(trees: list[Tree]) -> pd.DataFrame:
    rows: list[tuple[Any, ...]] = []

    def add(level: str, step: Step, parent: int | None, phase: str, returns: tuple[str, ...] | None) -> int:
        text, source = step.why
        more = (source or None, phase, step.kind, step.mark or None, step.via, returns)
        rows.append((level, step.op, parent, step.in_dtypes, step.out_dtypes, text, *more))
        return len(rows) - 1

    for tree in trees:
        why = tree.why._replace(text=f"{tree.why.text} {tree.autocast}".strip())
        call = add("call", Step(tree.call, tree.in_dtypes, tree.out_dtypes, why=why), None, "forward", tree.out_dtypes)
        for branch in tree.branches:
            ran = branch.step
            phase = "backward" if branch.backward else "forward"
            parent = add("aten", ran, call, phase, ran.out_dtypes)
            for expansion in branch.expansions:
                returns = None if expansion.outcome == "unknown" else expansion.returns
                cause = expansion.why
                for step in expansion.steps:
                    why = step.why._replace(
                        text=f"{cause.text} {step.why.text}", source=step.why.source or cause.source
                    )
                    add(expansion.level, replace(step, why=why), parent, phase, returns)
                if expansion.outcome != "split":
                    whole = Step(ran.op, ran.in_dtypes, expansion.returns, ran.kind, why=cause)
                    add(expansion.level, whole, parent, phase, returns)
    return _frame(rows, _STEP_COLUMNS).astype({"parent": "Int64"})


def route_table(trees: list[Tree]) -> pd.DataFrame:
    rows = []
    for tree in trees:
        for route in tree.routes:
            steps = essential(route)
            ops = tuple(step.op for step in steps)
            results = tuple(step.out_dtypes for step in steps)
            rows.append((tree.call, route.tracer, route.mode, ops, results, route.error or None))
    return _frame(rows, ["call", "tracer", "mode", "ops", "out_dtypes", "error"])


def registration_table(trees: list[Tree]) -> pd.DataFrame:
    rows = list(dict.fromkeys(tuple(entry) for tree in trees for entry in tree.registrations))
    return _frame(rows, ["op", "key", "source", "tracing_only"]).astype({"tracing_only": bool})


def _frame(rows: list[tuple[Any, ...]], columns: list[str]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=columns, dtype=object)
