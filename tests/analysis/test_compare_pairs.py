"""`ax.compare` on pairs of programs whose verdict, cause and place are known. The labels are model-labelled."""

import runpy
from pathlib import Path

import pytest
import torch

import ampexplore as ax

PAIRS = sorted((Path(__file__).parents[1] / "pairs").glob("*/*.py"))
PAIRS = [pytest.param(path, marks=[pytest.mark.slow] * ("inductor" in path.stem), id=path.stem) for path in PAIRS]


@pytest.mark.parametrize("path", PAIRS)
def test_the_verdict_the_cause_and_the_place(path):
    pair = runpy.run_path(str(path))
    a, b = (ax.capture(*side, **pair[letter]) for letter, side in zip("AB", pair["build"](), strict=True))
    found, truth = ax.compare(a, b), pair["TRUTH"]
    assert found.verdict == truth["verdict"] and found.cause in (truth["cause"], *truth.get("also", ()))
    if truth["verdict"] == "identical":
        assert torch.equal(a.output, b.output)
    lines = [number for number, line in enumerate(path.read_text().splitlines(), 1) if line.endswith("# culprit")]
    hits = [p for p in found.places if p.module in truth["modules"] or (p.file == str(path) and p.line in lines)]
    assert hits if truth["cause"] else not found.places
