"""Tells what a distributed job adds: its rank, collectives and casts."""

from __future__ import annotations

from .witness import Witness


class DistributedWitness(Witness):
    pass
