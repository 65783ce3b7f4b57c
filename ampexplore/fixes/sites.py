"""A repair's call sites in float32, as a patch."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress

from ..analysis.checks.facts import Facts
from ..diagnose.reruns import Reruns
from ..model.accuracy import CallSite
from ..runtime.internals import frames
from . import float32
from .swap import CannotRun
from .workspace import Workspace

_MOST_EDITS = 3


def patch_for(reruns: Reruns, sites: Collection[CallSite], passes: Callable[[], bool]) -> tuple[str, str | None] | None:
    """A diff that keeps these sites in float32, and its folder. `passes` runs the code while an edit is in place.

    It costs one run to read the lines and at most three trials; none if a site is in an installed package.
    """
    files = [site.file for site in sites if site.file and frames.owner(site.file) == "user"]
    if not sites or len(files) < len(sites):
        return None
    reruns.announce("reading the lines to patch")
    facts, workspace = Facts(reruns.recording), Workspace(reruns.program, reruns.recording, files)
    nodes = [node for node in facts.nodes if node.call.phase == "forward" and CallSite.of(node.call) in sites]
    proposals = float32.proposals(workspace.editors, facts, nodes, nodes)
    for change in workspace.changes(proposals, _MOST_EDITS):
        with suppress(CannotRun), workspace.edited(change):
            if passes():
                return change.diff, change.folder
    return None
