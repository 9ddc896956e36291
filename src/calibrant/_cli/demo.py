"""`calibrant example` and `calibrant demo`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from calibrant._base.options import ReadOptions
from calibrant._cli.flags import AsJson, Force, Seed
from calibrant._cli.output import print_json, print_status

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
    force: Force = False,
    seed: Seed = 0,
    as_json: AsJson = False,
    read_options: ReadOptions,
) -> None:
    """Rerun the paper's experiment: trigram models of English words with foreign noise."""
    from calibrant._base.outputs import claim_output
    from calibrant._base.ownership import PICTURE_SOFTWARE
    from calibrant._base.storage import atomic_write
    from calibrant._files.data.reading import Data, read_data
    from calibrant._files.tabular.roles import DataUse
    from calibrant._jobs import experiment
    from calibrant._jobs.inputs import list_inputs
    from calibrant._models.table import Table

    with claim_output(picture, list_inputs([], [name for name in (words, english) if name]), force=force):
        if words is None:
            target, clean_words = experiment.build_noisy_words()
        else:
            data = Data.concat(read_data([words], read_options, DataUse.TRAINING))
            target = Table(data.outcomes, [1] * len(data) if data.weights is None else data.weights)
            clean_words = set(target.outcomes)
        if english:
            clean_words = set(Data.concat(read_data([english], read_options, DataUse.TRAINING)).outcomes)
        trial = experiment.run(target, clean_words, seed)
        figure = _draw_experiment(trial)
        with atomic_write(picture) as stream:
            figure.savefig(stream, format="png", dpi=130, metadata={"Software": PICTURE_SOFTWARE})
    if as_json:
        extras = {"clean_mass": trial.clean_mass, "distinct": trial.distinct, "samples": trial.samples}
        print_json(trial.evaluation.to_dict() | extras)
    else:
        _show_experiment(trial, len(target), clean_label="English" if english or not words else "listed")
    print_status("saved", picture)


def _draw_experiment(trial: Experiment) -> Figure:
    """Return a figure with the fitted models' cumulative mass on the left, and their reliability on the right."""
    from matplotlib.figure import Figure

    from calibrant._jobs.evaluate import evaluate
    from calibrant._report.plots.plot import plot

    fitted = {name: trial.scores[name] for name in ("q1", "q2", "direct")}
    figure = Figure(figsize=(10.4, 3.9), layout="constrained")
    left, right = figure.subplots(1, 2)
    plot("cumulative", fitted, ax=left)
    plot("reliability", evaluate(fitted), ax=right)
    return figure


def _show_experiment(trial: Experiment, word_count: int, *, clean_label: str) -> None:
    """Print the models' losses, audits and samples, and then the point that the paper makes with them."""
    from calibrant._report.blocks import TextTable
    from calibrant._report.formatting import format_estimate, sanitise
    from calibrant._report.views import terminal

    console = terminal.make_console()
    console.print(f"Character trigrams fitted to {word_count:,} words")
    legend = [
        ("p", "the target itself"),
        ("q1", "maximum likelihood"),
        ("q2", "the paper's heuristic: maximum likelihood on p^1.4"),
        ("direct", f"{trial.fitted_under} loss, minimised"),
    ]
    terminal.show_sentences(console, legend)

    models = trial.evaluation.models
    audits = {name: model.calibration for name, model in models.items() if model.calibration}
    loss_rows, audit_rows = [], []
    for name, audit in audits.items():
        log, loglog = models[name].losses.values()
        loss_rows.append((name, *map(format_estimate, (log.raw, loglog.raw, log.calibrated, loglog.calibrated))))
        cells = f"{audit.total_variation:.3f}", f"{trial.clean_mass[name]:.1%}", f"{trial.distinct[name]:,}"
        audit_rows.append((name, audit.verdict, *cells))
    header = ("model", "log", "loglog", "calibrated log", "calibrated loglog")
    terminal.show_table(console, TextTable("Losses", header, loss_rows))
    header = ("model", "audit", "total variation", f"{clean_label} mass", "distinct in 10,000")
    terminal.show_table(console, TextTable("Audit, and words", header, audit_rows, label_columns=2))

    console.print("\nSamples", style="bold")
    terminal.show_sentences(console, [(name, sanitise(" ".join(words))) for name, words in trial.samples.items()])
    pair = next(pair for pair in trial.evaluation.comparisons if (pair.a, pair.b, pair.loss) == ("q1", "q2", "loglog"))
    console.print(
        f"\nUnder loglog, q1 minus q2 is {format_estimate(pair.raw_difference)} as they stand and "
        f"{format_estimate(pair.difference)} after recalibration. q2 is {audits['q2'].verdict}: "
        f"it misplaces {audits['q2'].total_variation:.0%} of its mass between buckets, "
        f"where q1 misplaces {audits['q1'].total_variation:.0%}. Winner between the two: {pair.winner or 'none'}."
    )
