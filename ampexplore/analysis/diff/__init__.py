"""Lists where two runs differ in dtypes, casts or success, and tells causes from consequences."""

from .comparer import compare
from .sides import BOTH_AOT_STAGES, StageSide, stages_needed

__all__ = ["BOTH_AOT_STAGES", "StageSide", "compare", "stages_needed"]
