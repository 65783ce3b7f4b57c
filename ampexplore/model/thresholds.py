"""The numbers by which a run is judged. docs/reference/judge.md explains them, and gives what healthy models measure.

An error is a relative L2 distance. A roundoff is the most that one rounding changes a number, as a share of it.
"""

from typing import NamedTuple


class Thresholds(NamedTuple):
    """Of one format. An error beyond the `tolerance` of outputs, or the `grad_tolerance` of gradients, is grave."""

    roundoff: float
    tolerance: float
    grad_tolerance: float

    @property
    def harmless(self) -> float:
        """The error of an output that needs no explanation."""
        return min(ROUNDOFFS["output"] * self.roundoff, self.tolerance)


# Models still train and predict well at these tolerances, which are several times what healthy transformers have.
THRESHOLDS = {
    "float32": Thresholds(2.0**-18, 1e-3, 0.03),  # 64 of its roundoffs, since it also rounds each term of a sum.
    "float16": Thresholds(2.0**-11, 0.01, 0.1),
    "bfloat16": Thresholds(2.0**-8, 0.05, 0.3),
    "float8": Thresholds(2.0**-4, 0.25, 0.6),
    "float4": Thresholds(2.0**-2, 0.8, 1.5),
}

# The plain allowances, in roundoffs. Most healthy results are within them, and cost no further run.
ROUNDOFFS = {
    "output": 3,
    "gradients": 8,  # Backward rounds as often again, and its sums cancel more.
    "gradient": 28,  # Among hundreds, some cancel far more than the rest.
    "change": 28,  # A change follows its gradient.
}
# A result that is beyond its allowance gets a note. At this many times its allowance, it gets a warning.
# Where no line is found to blame, it stays a note up to `RUINED_OUTPUT`: see analysis/checks/rounding.py.
ALARMING = 1.5
ALARMING_FOR_ALL_GRADIENTS = 2  # Faint gradients lose digits in float16, under any loss scale.

# A run rounds its activations too, where the jitter disturbs only what the step is given.
TIMES_JITTER = 4
# Where another run in the same format shows the spread, it has those roundings already.
TIMES_SPREAD = 3
# The error and the spread of fewer elements than this are a matter of luck.
FEW_ELEMENTS = 16
# A result with so few elements is allowed this many times its spread.
TIMES_SPREAD_OF_FEW = 9
# The largest spread of so many jitters counts.
MOST_JITTERS = 3
# One jitter is enough for an error of so many times its allowance.
BEYOND_LUCK = 10
# A result that is this far off may be nothing but rounding.
DOUBTFUL_SPREAD = 0.5
# It is nothing but rounding if a jitter of a few of float32's roundings still moves it by this share.
SPREAD_OF_NOISE = 0.05
# So is a gradient that a jitter of one rounding makes grow by this factor.
GROWTH_OF_NOISE = 10

# A decision is close if its operand is within so many roundoffs of float32's, measured by the operand's deviation.
CLOSE_ROUNDOFFS = 16
# Another run of the same code flips other close decisions, and perhaps a few more.
TIMES_FLIPS = 1.5
# Adam steps by the sign of a gradient, so the change of an element says nothing if its gradient is this far off.
UNSURE_GRADIENT = 0.25
# A stored half-precision tensor must round its new value, by up to a roundoff. It is allowed so many.
STORED_ROUNDOFFS = 1.2
# A change that is this far off is lost, which the rounding of a stored tensor does not excuse.
LOST_CHANGE = 0.75
# An output, or one row of it, is ruined at this error, however sensitive the code is.
RUINED_OUTPUT = 0.3
LEAST_ROWS = 8  # One of fewer rows shows in the error of the whole.

# Lines in float32 mend a result if they leave at most this share of its error.
MENDED = 0.25
# They may leave this share if the result is then within its allowance.
MENDED_WITHIN_ALLOWANCE = 0.5
# So many lines can be named as the cause.
MOST_LINES = 4
# Where more are needed, one line is named only if it has this share of the squared error by itself.
DECISIVE_SHARE = 0.5

# Code masks with -inf, with the least number of a dtype, and with the likes of -1e4 and -1e9.
LEAST_MASK = 1e3

# Checking an op. A backward that computes a softmax again from its logsumexp is exact only for scores up to this size.
LARGEST_SCORE = 2e4
# Where large values saturate an op, a gradient that is so many times the true one is the rounding of terms that cancel.
TIMES_VANISHED = 2

# Comparing two runs. Float32 values that were computed in another order are closer than the first number. Float64 runs
# share the float32 weights and constants, and their sketches are float32, so they agree to the second.
SAME_IN_FLOAT32 = 2e-5
SAME_IN_FLOAT64 = 5e-7
# Below this gap, float32 outputs need no check in float64.
FLOAT32_NOISE = 1e-6
# That holds for up to so many calls. Beyond them, the gap grows with the square root of their number.
CALLS_OF_NOISE = 100
# Gradients and changes get so many times that gap.
TIMES_NOISE = 20
# Float64's own rounding stays far below this.
FLOAT64_NOISE = 1e-12
# Two sides whose errors are independent and of one size are 1.4 times that size apart.
TIMES_OWN_ERROR = 2
# On its way to the outputs, a difference is taken to grow by at most this factor.
MOST_GROWTH = 50
# One that fades by more than this in other code has been undone, as that of a scale which one side applies later.
MOST_FADING = 1e-3
# Results that are further apart than this have nothing in common, however much both have rounded.
MOST_EXPLAINED_GAP = 0.9
# A gradient or an update below this share of a typical one may be all noise, and is measured as if it were that large.
LEAST_OF_TYPICAL = 0.01
# Where a run cannot be made to decide as its reference does, so large a share of its choices may flip.
FLIPPED_SHARE = 0.1
