"""What a summary is judged by."""

from collections.abc import Mapping
from dataclasses import dataclass

from calibrant._base.errors import CalibrantError
from calibrant._base.options import EvaluationOptions
from calibrant._core.fields import NO_SLICES, SliceRequest
from calibrant._core.formula import Formula
from calibrant._stats.intervals import Level


@dataclass(frozen=True)
class Criteria:
    """If `anytime`, the intervals hold however the run was stopped."""

    losses: list[Formula]
    judging: EvaluationOptions = EvaluationOptions()  # noqa: RUF009 (it is frozen)
    anytime: bool = False
    asked: SliceRequest = NO_SLICES
    class_groups: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        if not self.losses:
            raise CalibrantError("there is no loss to evaluate; name at least one")
        if self.class_groups is not None and not self.asked.classes:
            raise CalibrantError("--class-groups is for the audit by class; give --by class too")

    @property
    def level(self) -> Level:
        """The error rate of a single interval."""
        return Level(1 - self.judging.confidence, self.anytime)
