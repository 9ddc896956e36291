"""The result that users get, together with its views."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from calibrant._base.errors import CalibrantError
from calibrant._base.options import PathLike
from calibrant._core.results import Result
from calibrant._report.excerpts import without_excerpts
from calibrant._report.views import export
from calibrant._report.views.markdown import render_markdown

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, repr=False)
class Evaluation(Result):
    """The result of an evaluation, which cannot be changed and which prints as it does in the terminal.

    Its attributes, except for `repairs`, are the keys of `to_dict()`.
    """

    @classmethod
    def of(cls, result: Result) -> Evaluation:
        """Return the same result, with the methods that show and save it."""
        return cls(**vars(result))

    def __repr__(self) -> str:
        return self.to_text()

    def to_text(self, *, details: bool = False) -> str:
        """Return the first screen as the terminal shows it, followed by any gates.

        Args:
            details: Whether to include every table and warning, as `--details` does.
        """
        from calibrant._report.views.terminal import render_text

        return render_text(self, details=details)

    def _repr_html_(self) -> str:
        from calibrant._report.views.page import render_fragment

        return render_fragment(self)

    def to_frame(self) -> DataFrame:
        """Return a pandas data frame with one row for each estimate: losses, perplexities and differences."""
        try:
            import pandas
        except ImportError as error:
            raise CalibrantError("to_frame needs pandas; run: pip install pandas") from error
        return pandas.DataFrame(export.list_records(self))

    def to_markdown(self, *, excerpts: bool = False) -> str:
        """Return a report for a pull request or a model card, with most tables folded away.

        Args:
            excerpts: Whether it quotes the data.
        """
        return render_markdown(self if excerpts else without_excerpts(self))

    def to_latex(self) -> str:
        """Return the tables as LaTeX, for the booktabs package."""
        return export.render_latex(without_excerpts(self))

    def to_csv(self) -> str:
        """Return the rows of `to_frame` as CSV, in full precision."""
        return export.render_csv(self)

    def report(self, path: PathLike, *, excerpts: bool | None = None, force: bool = False) -> None:
        """Write a report to a file.

        Args:
            path: The file, whose ending sets the format: `.html` for a self-contained page, or `.md`, `.tex`, `.csv`
                or `.json`.
            excerpts: Whether it quotes the data. By default `.md` and `.tex` do not, and the others do.
            force: Whether to replace a file that Calibrant did not write.
        """
        export.save_report(self, path, excerpts=excerpts, force=force)
