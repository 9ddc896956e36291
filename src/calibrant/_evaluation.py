"""`evaluate`, and the result that it returns together with its views."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from calibrant._analysis.conclude import Options, conclude
from calibrant._analysis.result import Result
from calibrant._analysis.stream import summarise_all
from calibrant._errors import CalibrantError
from calibrant._losses import DEFAULT_LOSSES, LossLike, resolve
from calibrant._scores import Scores
from calibrant._storage import PathLike


@dataclass(frozen=True, repr=False)
class Evaluation(Result):
    """A frozen result. Its attributes mirror the keys of `to_dict()`; printing it gives the terminal view."""

    def __repr__(self) -> str:
        from calibrant._report.terminal import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from calibrant._report.page import fragment

        return fragment(self)

    def to_frame(self) -> Any:
        """A pandas data frame with one row for each estimate: losses, perplexities and differences."""
        from calibrant._report.export import records

        try:
            import pandas
        except ImportError as error:
            raise CalibrantError("to_frame needs pandas; run: pip install pandas") from error
        return pandas.DataFrame(records(self))

    def to_markdown(self) -> str:
        """The verdict and the tables as Markdown."""
        from calibrant._report.export import markdown

        return markdown(self)

    def to_latex(self) -> str:
        """The tables as LaTeX, for the booktabs package."""
        from calibrant._report.export import latex

        return latex(self)

    def to_csv(self) -> str:
        """The rows of `to_frame` as CSV, in full precision."""
        from calibrant._report.export import as_csv

        return as_csv(self)

    def report(self, path: PathLike) -> None:
        """Write a self-contained `.html` page or, by the file's ending, `.md`, `.tex`, `.csv` or `.json`."""
        from calibrant._report.export import save

        save(self, path)


def evaluate(
    scores: Scores | Iterable[Scores] | Mapping[str, Scores | Iterable[Scores]],
    *,
    losses: LossLike | Iterable[LossLike] = DEFAULT_LOSSES,
    confidence: float = 0.95,
    buckets: int = 32,
    tolerance: float = 0.1,
) -> Evaluation:
    """Losses with intervals and an audit for each model, and a verdict for each pair.

    `scores` is one model's Scores, or a mapping from names to Scores. An iterable of batches may stand for any of
    them; it is read once, in bounded memory. `buckets` is the number used for calibrated losses. `tolerance` is how
    far observed / expected mass may be from 1 in a calibrated bucket.

    >>> evaluate(Scores([-1.0, -1.0, -1.0, -5.0])).models["model"].losses["log"].raw.mean
    2.0
    """
    options = Options(resolve(losses), confidence, buckets, tolerance)
    sources = {str(name): item for name, item in scores.items()} if isinstance(scores, Mapping) else {"model": scores}
    if not sources:
        raise CalibrantError("there is no model to evaluate; give Scores, or a mapping from names to Scores")
    return Evaluation(**vars(conclude(summarise_all(sources, options.losses), options)))
