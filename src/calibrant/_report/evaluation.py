"""The result that users get, together with its views."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING

from calibrant._analysis.compare.comparisons import Verdict
from calibrant._analysis.compare.gates import gate
from calibrant._analysis.evaluate import Conclusion
from calibrant._base import VERSION
from calibrant._base.errors import CalibrantError
from calibrant._base.options import GateOptions, PathLike
from calibrant._core.reasons import Reason
from calibrant._core.results import Comparison, Frozen, Result, Slice
from calibrant._report import export
from calibrant._report.markdown import markdown
from calibrant._report.words import sentence

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, repr=False)
class Evaluation(Result):
    """A frozen result. Its attributes, but for `repairs`, are the keys of `to_dict()`. It prints as in the terminal."""

    def __repr__(self) -> str:
        return self.to_text()

    def to_text(self, *, details: bool = False) -> str:
        """The terminal view: the ranking and the verdict or, with `details`, every table too."""
        from calibrant._report.terminal import as_text

        return as_text(self, details=details)

    def _repr_html_(self) -> str:
        from calibrant._report.page import fragment

        return fragment(self)

    def to_frame(self) -> DataFrame:
        """A pandas data frame with one row for each estimate: losses, perplexities and differences."""
        try:
            import pandas
        except ImportError as error:
            raise CalibrantError("to_frame needs pandas; run: pip install pandas") from error
        return pandas.DataFrame(export.records(self))

    def to_markdown(self) -> str:
        """A report for a pull request or a model card, with most tables folded away."""
        return markdown(self)

    def to_latex(self) -> str:
        """The tables as LaTeX, for the booktabs package."""
        return export.latex(self)

    def to_csv(self) -> str:
        """The rows of `to_frame` as CSV, in full precision."""
        return export.as_csv(self)

    def report(self, path: PathLike) -> None:
        """Write a self-contained `.html` page or, by the file's ending, `.md`, `.tex`, `.csv` or `.json`."""
        export.save(self, path)


def evaluation_of(found: Conclusion, gates: GateOptions | None = None) -> Evaluation:
    criteria = found.criteria
    settings = {
        "losses": tuple(loss.name for loss in criteria.losses),
        "buckets": found.buckets,
        "tolerance": criteria.judging.tolerance,
        "comparison_confidence": 1 - found.pair_level.alpha,
        "anytime_valid": criteria.anytime,
        "version": VERSION,
    }
    if criteria.asked.names():
        settings["by"] = criteria.asked.names()
    slices = (
        Slice(item.by, item.value or None, Frozen(item.models), tuple(map(_comparison, item.verdicts)))
        for item in found.slices.found
    )
    return Evaluation(
        criteria.judging.confidence,
        found.warnings,
        Frozen(found.models),
        tuple(map(_comparison, found.verdicts)),
        Frozen(settings),
        gate=None if gates is None else gate(found, gates, sentence),
        slices=tuple(slices),
        slice_means=tuple(found.slices.means),
        ranking=tuple(replace(rank, reason=_worded(withheld)) for rank, withheld in found.ranking),
    )


def _worded(reason: Reason | None) -> str | None:
    return None if reason is None else sentence(reason)


def _comparison(verdict: Verdict) -> Comparison:
    figures = {field.name: getattr(verdict, field.name) for field in fields(verdict)}
    return Comparison(reason=_worded(figures.pop("withheld")), **figures)
