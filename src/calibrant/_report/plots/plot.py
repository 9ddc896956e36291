"""`plot`, and the plots of the pooled result."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Literal, TypeAlias, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from calibrant._base.errors import CalibrantError, quote
from calibrant._core.losses import DEFAULT_LOSSES, Loss, LossLike, loss as find_loss
from calibrant._core.results import Audit, Bucket, Result
from calibrant._core.scores import Scores
from calibrant._report.numbers import metric_in, short_names
from calibrant._report.plots.drawing import (
    chosen_loss,
    clipped,
    intervals,
    label_ratios,
    legend,
    models_named,
    nothing,
    plain_text,
    styles,
)
from calibrant._report.plots.ranking_plots import behind, checkpoints
from calibrant._report.plots.slice_plots import classes, only_by, slices

Kind: TypeAlias = Literal[
    "ranking",
    "checkpoints",
    "reliability",
    "surprisal",
    "losses",
    "differences",
    "slices",
    "classes",
    "cumulative",
    "curves",
]
_LEAST_MASS = 1e-4
WIDTH = 5.2


def _audits(result: Result, model: str | None) -> dict[str, Audit]:
    return {name: audit for name in models_named(result, model) if (audit := result.models[name].calibration)}


def _middle(bucket: Bucket) -> float:
    """In log10. A bucket that is open below stands one decade past its top."""
    return (bucket.log10_high + bucket.log10_low) / 2 if bucket.log10_low > -math.inf else bucket.log10_high - 1


def _drawn(audit: Audit) -> list[Bucket]:
    """The buckets that hold a draw, enough mass to matter, or a ratio that is estimated to within a factor of ten.

    A known target flags every one, however light.
    """
    finite = [b for b in audit.buckets if b.log10_high > -math.inf]
    telling = [b for b in finite if b.ratio.low < b.ratio.high < 10 * b.ratio.low]
    return [b for b in finite if b.count > 0 or max(b.observed, b.expected) > _LEAST_MASS or b in telling]


def _logit(bucket: Bucket) -> float:
    """log10 of the odds, which is log10 of the probability in the tail and keeps the top buckets apart."""
    middle = _middle(bucket)
    return middle - math.log10(1 - 10**middle)


def _probability_at(odds: float) -> str:
    """The label at these base-10 log-odds. Ticks are at whole ones, unless the range is too narrow for that."""
    if odds < -2 and odds == round(odds):
        return f"1e{odds:.0f}"
    if odds < -300:
        return f"{10 ** (odds % 1):.3g}e{math.floor(odds)}"
    digits = max(round(odds), 1) + (0 if odds == round(odds) else 1)
    return f"{1 / (1 + 10**-odds):.{digits}g}"


def reliability(ax: Axes, result: Result, model: str | None = None, loss: str | None = None) -> None:
    """Observed over expected mass against probability."""
    audits, tolerance = _audits(result, model), result.settings["tolerance"]
    if not any(map(_drawn, audits.values())):
        return nothing(ax, "No audit: it needs the whole distribution")
    ax.axhspan(1 - tolerance, 1 + tolerance, color="#DDDDDD", lw=0, label=f"within {tolerance:.0%}")
    ratios = [1 - 2 * tolerance, 1 + 2 * tolerance]
    for (name, audit), (colour, marker, dashes) in zip(audits.items(), styles(), strict=False):
        if not (buckets := _drawn(audit)):
            continue
        x = np.array(list(map(_logit, buckets)))
        mean, low, high = clipped([b.ratio for b in buckets])
        seen, flagged = (
            np.array([b.ratio.mean > 0 for b in buckets]),
            np.array([b.status == "outside" for b in buckets]),
        )
        ratios += mean[seen | flagged].tolist()
        if len(audits) <= 3:
            ax.fill_between(x, low, high, color=colour, alpha=0.15, lw=0)
        ax.plot(
            x[seen],
            mean[seen],
            color=colour,
            ls=dashes,
            marker=marker,
            mfc="white",
            ms=4.5,
            lw=1.2,
            label=plain_text(name),
        )
        ax.plot(x[flagged], mean[flagged], color=colour, ls="", marker=marker, ms=5.5)
        if len(audits) == 1 and not math.isnan(buckets[0].count):
            write = partial(ax.text, transform=ax.get_xaxis_transform(), rotation=90, ha="center", fontsize=6.5)
            for place, bucket in list(zip(x, buckets, strict=True))[:: 1 + len(buckets) // 30]:
                write(place, 0.02, f"{bucket.count:,.0f}", color="#444444")
    ax.set(yscale="log", ylim=(max(min(ratios), 0.01) / 2.2, max(ratios) * 1.6), ylabel="observed / expected mass")
    ax.set_xlabel("probability given (filled marks are flagged" + ("; figures are counts)" if ax.texts else ")"))
    ax.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    ax.xaxis.set_major_formatter(lambda x, _: _probability_at(x))
    label_ratios(ax.yaxis, narrow=max(ratios) / max(min(ratios), 0.01) < 20)
    legend(ax)
    return None


def surprisal(ax: Axes, result: Result, model: str | None = None, loss: str | None = None) -> None:
    """The share of mass beyond each surprisal, in the data and as the model expects it."""
    audits = _audits(result, model)
    if not any(map(_drawn, audits.values())):
        return nothing(ax, "No audit: it needs the whole distribution")
    least, deepest = 0.1, 1.0
    for (name, audit), (colour, marker, _) in zip(audits.items(), styles(), strict=False):
        x = -math.log(10) * np.array([bucket.log10_high for bucket in audit.buckets])
        observed, expected = np.cumsum([(b.observed, b.expected) for b in audit.buckets[::-1]], axis=0)[::-1].T
        seen = (observed > 0) & np.isfinite(x)
        least, deepest = min(least, observed[seen].min(initial=1)), max(deepest, x[seen].max(initial=0))
        ax.plot(x[seen], observed[seen], color=colour, marker=marker, ms=4, lw=1.2, label=plain_text(name))
        ax.plot(x[expected > 0], expected[expected > 0], color=colour, ls=":", lw=1.4)
    ax.plot([], [], color="#555555", ls=":", label="what each expects")
    ax.set(xlim=(-deepest / 50, deepest * 1.1), xlabel="surprisal, nats")
    ax.set(yscale="log", ylim=(least / 30, 1.6), ylabel="share at least this surprising")
    legend(ax)
    return None


def losses(ax: Axes, result: Result, model: str | None = None, loss: str | None = None) -> None:
    """Each model's raw loss beside its calibrated loss."""
    loss = chosen_loss(loss, list(result.settings["losses"]))
    items = [item.losses[loss] for item in result.models.values()]
    labels = list(map(plain_text, short_names(result.models).values()))
    intervals(ax, labels, {"raw": [item.raw for item in items], "calibrated": [item.calibrated for item in items]})
    ax.set_xlabel(f"{plain_text(loss)} loss (lower is better)")


def differences(ax: Axes, result: Result, model: str | None = None, loss: str | None = None) -> None:
    judged = [item for item in result.comparisons if item.difference and model in (None, item.a, item.b)]
    if not judged:
        return nothing(ax, "No pair of models to compare")
    loss = chosen_loss(loss, list(dict.fromkeys(item.loss for item in judged)))
    items = [item for item in judged if item.loss == loss]
    calibrated = [item.difference if item.basis == "calibrated" else None for item in items]
    ax.axvline(0, color="#555555", lw=0.8)
    short = short_names(result.models)
    labels = [f"{plain_text(short[item.a], 16)} − {plain_text(short[item.b], 16)}" for item in items]
    intervals(ax, labels, {"raw": [item.raw_difference for item in items], "calibrated": calibrated})
    side = "above" if metric_in(result, loss).higher_is_better else "below"
    ax.set_xlabel(f"difference in {plain_text(loss)}\n({side} 0 favours the first)")
    return None


def cumulative(ax: Axes, scores: Mapping[str, Scores]) -> None:
    """The paper's plot: each model's mass on the target's likeliest outcomes."""
    weights = [item.columns.weights for item in scores.values() if isinstance(item, Scores)]
    target = weights[0] if len(weights) == len(scores) > 0 else None
    if target is None or any(other is None or not np.array_equal(other, target) for other in weights):
        raise CalibrantError(
            "the cumulative plot needs {name: Scores} on the same distinct outcomes, with counts or probs"
        )
    order = np.argsort(-target, kind="stable")
    ranks = np.unique(np.geomspace(1, len(order), 400).round().astype(int))
    curves = {plain_text(name): np.exp(item.logprob) for name, item in scores.items()}
    ax.plot(ranks, np.cumsum(target[order])[ranks - 1] / target.sum(), color="#999999", lw=3, label="the target")
    for (name, mass), (colour, _, dashes) in zip(curves.items(), styles(), strict=False):
        ax.plot(ranks, np.cumsum(mass[order])[ranks - 1], color=colour, ls=dashes, label=name)
    ax.set(xscale="log", ylim=(0, 1.02), xlabel="outcomes, the target's likeliest first", ylabel="cumulative mass")
    legend(ax)


def curves(ax: Axes, names: LossLike | Iterable[LossLike]) -> None:
    """Each loss against probability, scaled so that the shapes can be compared."""
    q = np.geomspace(1e-8, 1, 400)
    chosen = map(find_loss, [names] if isinstance(names, str | Loss) else names)
    for loss, (colour, _, dashes) in zip({item.name: item for item in chosen}.values(), styles(), strict=False):
        values, (low, high) = loss(np.log(q)), loss(np.log([0.5, 1e-4]))
        ax.plot(q, (values - low) / (high - low), color=colour, ls=dashes, label=plain_text(loss.name))
    ax.set(xscale="log", xlabel="probability given to the outcome")
    ax.set(ylim=(-0.7, 2.4), ylabel="loss, scaled to 0 at 0.5 and 1 at 1e-4")
    legend(ax)


_OF_RESULTS = {
    "ranking": behind,
    "checkpoints": checkpoints,
    "reliability": reliability,
    "surprisal": surprisal,
    "losses": losses,
    "differences": differences,
    "slices": slices,
    "classes": classes,
}


def plot(
    kind: Kind,
    source: Result | Mapping[str, Scores] | LossLike | Iterable[LossLike] = DEFAULT_LOSSES,
    *,
    ax: Axes | None = None,
    model: str | None = None,
    loss: str | None = None,
    by: str | None = None,
) -> Figure:
    """Draw on `ax`, or on a new figure, and return the figure.

    "ranking" and "checkpoints" take an Evaluation. So do "reliability", "surprisal", "losses", "differences", "slices"
    and "classes", which may be narrowed to one `model` or `loss`, and "slices" to the field `by` (by default the first
    of each). "cumulative" takes `{name: Scores}` with counts or probs. "curves" takes losses.
    """
    if kind not in (*_OF_RESULTS, "cumulative", "curves"):
        raise CalibrantError(f"unknown plot {quote(kind)}; choose from {', '.join(_OF_RESULTS)}, cumulative, curves")
    if (kind in _OF_RESULTS) != isinstance(source, Result) or (kind == "cumulative") != isinstance(source, Mapping):
        raise CalibrantError(
            f"the {kind} plot cannot be drawn from a {type(source).__name__}; see help(calibrant.plot)"
        )
    own = ax is None
    axes = Figure(figsize=(WIDTH, 3.7), layout="constrained").subplots() if ax is None else ax
    if isinstance(source, Result):
        _OF_RESULTS[kind](axes, source if by is None else only_by(source, by), model, loss)
    elif isinstance(source, Mapping):
        cumulative(axes, source)
    else:
        curves(axes, cast(Iterable[LossLike], source))
    axes.spines[["top", "right"]].set_visible(False)
    figure = axes.get_figure(root=True)
    assert figure is not None
    if own and kind in ("ranking", "losses", "differences", "slices", "classes"):
        figure.set_figheight(1.15 + 0.3 * max(len(axes.get_yticks()), 2))
    return figure
