"""`calibrant example` and `calibrant demo`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from calibrant._base.options import ReadOptions
from calibrant._cli.flags import AsJson, Seed
from calibrant._cli.output import print_json, tell

if TYPE_CHECKING:
    from calibrant._jobs.experiment import Experiment


def example() -> None:
    """Print 40 short texts, one a line, to try language models on."""
    from importlib.resources import files

    print(files("calibrant._cli").joinpath("passages.txt").read_text("utf-8"), end="")


def demo(
    *,
    words: Annotated[
        str | None, typer.Option(metavar="FILE", help="Words with counts or probabilities, in place of wordfreq's.")
    ] = None,
    english: Annotated[
        str | None, typer.Option(metavar="FILE", help="With --words: the clean words. By default all of them.")
    ] = None,
    picture: Annotated[
        Path, typer.Option("-o", "--output", metavar="FILE", help="The picture to write, as PNG.")
    ] = Path("calibrant-demo.png"),
    seed: Seed = 0,
    as_json: AsJson = False,
    read_options: ReadOptions,
) -> None:
    """Rerun the paper's experiment: trigram models of English words with foreign noise."""
    from matplotlib.figure import Figure

    from calibrant._base.outputs import claimed
    from calibrant._base.storage import replacing
    from calibrant._files.data.columns import Use
    from calibrant._files.data.reading import Data, read_data
    from calibrant._jobs import experiment
    from calibrant._jobs.evaluate import evaluate
    from calibrant._jobs.inputs import inputs_of
    from calibrant._models.table import Table
    from calibrant._report.plots.plot import plot

    if words is None:
        target, clean = experiment.noisy_words()
    else:
        data = Data.concat(read_data([words], read_options, Use.TRAINING))
        target = Table(data.outcomes, [1] * len(data) if data.weights is None else data.weights)
        clean = set(target.outcomes)
    clean = set(Data.concat(read_data([english], read_options, Use.TRAINING)).outcomes) if english else clean
    found = experiment.run(target, clean, seed)
    figure = Figure(figsize=(10.4, 3.9), layout="constrained")
    left, right = figure.subplots(1, 2)
    plot("cumulative", {name: scores for name, scores in found.scores.items() if name != "p"}, ax=left)
    plot("reliability", evaluate({name: found.scores[name] for name in ("q1", "q2", "direct")}), ax=right)
    with claimed(picture, inputs_of([], [name for name in (words, english) if name])), replacing(picture) as stream:
        figure.savefig(stream, format="png", dpi=130)
    if as_json:
        words_drawn = {"clean_mass": found.clean_mass, "distinct": found.distinct, "samples": found.samples}
        print_json(found.evaluation.to_dict() | words_drawn)
    else:
        _show(found, len(target), "English" if english or not words else "listed")
    tell("saved", picture)


def _show(found: Experiment, size: int, clean: str) -> None:
    from calibrant._report import numbers
    from calibrant._report.blocks import TextTable
    from calibrant._report.views import terminal

    out, models = terminal.console(), found.evaluation.models
    out.print(f"Character trigrams fitted to {size:,} words")
    legend = [("p", "the target itself"), ("q1", "maximum likelihood")]
    legend.append(("q2", "the paper's heuristic: maximum likelihood on p^1.4"))
    terminal.show_sentences(out, [*legend, ("direct", f"{found.fitted_under} loss, minimised")])
    audits = {name: model.calibration for name, model in models.items() if model.calibration}
    losses, rows = [], []
    for name, audit in audits.items():
        log, loglog = models[name].losses.values()
        losses.append((name, *map(numbers.plus_minus, (log.raw, loglog.raw, log.calibrated, loglog.calibrated))))
        figures = f"{audit.total_variation:.3f}", f"{found.clean_mass[name]:.1%}", f"{found.distinct[name]:,}"
        rows.append((name, audit.verdict, *figures))
    header = ("model", "log", "loglog", "calibrated log", "calibrated loglog")
    terminal.show_table(out, TextTable("Losses", header, losses))
    header = ("model", "audit", "total variation", f"{clean} mass", "distinct in 10,000")
    terminal.show_table(out, TextTable("Audit, and words", header, rows, 2))
    out.print("\nSamples", style="bold")
    terminal.show_sentences(out, [(name, numbers.safe(" ".join(drawn))) for name, drawn in found.samples.items()])
    pair = next(item for item in found.evaluation.comparisons if (item.a, item.b, item.loss) == ("q1", "q2", "loglog"))
    out.print(
        f"\nUnder loglog, q1 minus q2 is {numbers.plus_minus(pair.raw_difference)} as they stand and "
        f"{numbers.plus_minus(pair.difference)} after recalibration. q2 is {audits['q2'].verdict}: "
        f"it misplaces {audits['q2'].total_variation:.0%} of its mass between buckets, "
        f"where q1 misplaces {audits['q1'].total_variation:.0%}. Winner between the two: {pair.winner or 'none'}."
    )
