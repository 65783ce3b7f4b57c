"""Notes what the checks need to know beyond the ops."""

from __future__ import annotations

from .witness import Witness


class EvidenceWitness(Witness):
    pass
