"""A repair's call sites in float32, as a patch."""

from __future__ import annotations

from collections.abc import Callable, Collection

from ...analysis.checks.facts import Facts
from ...model.accuracy import CallSite
from ...model.recording import Recording
from ..internals import frames
from ..program.program import Program
from ..replay.rerun import Rerun, rerun
from . import float32
from .workspace import Workspace

_MOST_EDITS = 3


def patch_for(
    program: Program, recording: Recording, sites: Collection[CallSite], accepts: Callable[[Rerun], bool]
) -> str | None:
    """A diff that keeps these sites in float32, if a run of the edited code is one that `accepts` takes.

    It costs one run to read the lines and at most three for edits; none if a site is in an installed package.
    """
    files = [site.file for site in sites if site.file and frames.owner(site.file) == "user"]
    if not sites or len(files) < len(sites):
        return None
    facts, workspace = Facts(recording), Workspace(program, recording, files)
    nodes = [node for node in facts.nodes if node.call.phase == "forward" and CallSite.of(node.call) in sites]
    proposals = float32.proposals(workspace.editors, facts, nodes, nodes)
    passed = workspace.first_that_passes(proposals, lambda _: accepts(rerun(program, recording)), _MOST_EDITS)
    return passed[0].diff if passed else None
