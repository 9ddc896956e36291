"""The result that users get, together with its views."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from calibrant._base.errors import CalibrantError
from calibrant._base.options import PathLike
from calibrant._core.results import Result
from calibrant._report.views import export
from calibrant._report.views.markdown import markdown

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, repr=False)
class Evaluation(Result):
    """A frozen result. Its attributes, but for `repairs`, are the keys of `to_dict()`. It prints as in the terminal."""

    @classmethod
    def of(cls, result: Result) -> Evaluation:
        """Return the same result, with the methods that show and save it."""
        return cls(**vars(result))

    def __repr__(self) -> str:
        return self.to_text()

    def to_text(self, *, details: bool = False) -> str:
        """The terminal view: the ranking and the verdict or, with `details`, every table too."""
        from calibrant._report.views.terminal import as_text

        return as_text(self, details=details)

    def _repr_html_(self) -> str:
        from calibrant._report.views.page import fragment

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
