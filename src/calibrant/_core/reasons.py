"""Why a verdict or a plan is withheld or qualified: a code and its values. `_report/words.py` has the sentences."""

from dataclasses import dataclass
from enum import Enum, auto

# With fewer independent units, not even a sign test can reach 95%.
UNITS_FOR_WINNER = 6


class Code(Enum):
    # No amount of data gives a winner.
    DIFFERENT_TOKENS = auto()
    DIFFERENT_TEXT = auto()
    CENSORED = auto()
    BOTH_INFINITE = auto()
    OWN_OUTPUT = auto()
    NO_SPECTRUM = auto()
    IMPROPER = auto()
    UNSAMPLED_BUCKET = auto()
    UNSTABLE = auto()
    LOSES_TEXT = auto()
    SLICE_AS_IT_STANDS = auto()
    # More data would, but the pilot has no difference to plan from.
    COARSE_BUCKETS = auto()
    # The difference means what it should, so a study can be planned from it.
    FEW_UNITS = auto()
    NOT_ROBUST = auto()
    WORSE_RAW = auto()
    # Of a plan.
    NO_SPREAD = auto()
    NO_DIFFERENCE = auto()
    PILOTS_DIFFERENCE = auto()
    OTHER_BUCKETS = auto()


@dataclass(frozen=True)
class Reason:
    """A code, with the model and the loss that it is about, where it is about one."""

    code: Code
    model: str = ""
    loss: str = ""
