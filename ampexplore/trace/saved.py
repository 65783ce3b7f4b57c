"""Finds the memory that eager autograd keeps for backward."""

from __future__ import annotations

from .witness import Witness


class SavedWitness(Witness):
    pass
