"""Plots. Models differ in marker and dashes as well as in colour, and the colours are Okabe and Ito's."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import cycle
from typing import Literal, TypeAlias, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from calibrant._base.errors import CalibrantError, quote
from calibrant._base.public import record_of
from calibrant._core.losses import DEFAULT_LOSSES, Loss, LossLike, loss as find_loss
from calibrant._core.results import Audit, Bucket, Estimate, Result
from calibrant._core.scores import Scores
from calibrant._report.words import safe, short_names, shortened

Kind: TypeAlias = Literal["reliability", "surprisal", "losses", "differences", "cumulative", "curves"]
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#000000", "#CC79A7", "#E69F00", "#56B4E9", "#777777")
_MARKERS = "os^DvPX*"
_DASHES = ("-", "--", "-.", ":")
_RATIO_LIMIT = 100.0
_LEAST_MASS = 1e-4
WIDTH = 5.2


def _text(label: object, most: int = 30) -> str:
    """A user's text, short, and with nothing in it read as mathematics or as a hidden legend entry."""
    text = shortened(safe(label), most)
    text = text.replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def _styles() -> Iterator[tuple[str, str, str]]:
    return zip(cycle(_COLOURS), cycle(_MARKERS), cycle(_DASHES), strict=False)


def _nothing(ax: Axes, why: str) -> None:
    ax.text(0.5, 0.5, why, ha="center", va="center", transform=ax.transAxes, color="#555555")
    ax.set_axis_off()


def _legend(ax: Axes) -> None:
    ax.legend(frameon=False, fontsize=8, ncols=2, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0.2)


def _audits(result: Result, model: str | None) -> dict[str, Audit]:
    if model is not None and model not in result.models:
        raise CalibrantError(f"there is no model {quote(model)}; choose from {', '.join(map(quote, result.models))}")
    return {
        name: item.calibration for name, item in result.models.items() if item.calibration and model in (None, name)
    }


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
        return _nothing(ax, "No audit: it needs the whole distribution")
    ax.axhspan(1 - tolerance, 1 + tolerance, color="#DDDDDD", lw=0, label=f"within {tolerance:.0%}")
    ratios = [1 - 2 * tolerance, 1 + 2 * tolerance]
    for (name, audit), (colour, marker, dashes) in zip(audits.items(), _styles(), strict=False):
        if not (buckets := _drawn(audit)):
            continue
        x = np.array(list(map(_logit, buckets)))
        raw = np.array([(b.ratio.mean, b.ratio.low, b.ratio.high) for b in buckets])
        mean, low, high = np.clip(raw, 1 / _RATIO_LIMIT, _RATIO_LIMIT).T
        seen, flagged = raw[:, 0] > 0, np.array([b.status == "outside" for b in buckets])
        ratios += mean[seen | flagged].tolist()
        if len(audits) <= 3:
            ax.fill_between(x, low, high, color=colour, alpha=0.15, lw=0)
        ax.plot(
            x[seen], mean[seen], color=colour, ls=dashes, marker=marker, mfc="white", ms=4.5, lw=1.2, label=_text(name)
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
    narrow = max(ratios) / max(min(ratios), 0.01) < 20
    limits = {_RATIO_LIMIT: "≥ ", 1 / _RATIO_LIMIT: "≤ "}
    ax.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{limits.get(round(y, 6), '')}{y:g}"))
    ax.yaxis.set_minor_formatter(
        FuncFormatter(lambda y, _: f"{y:g}" if f"{y:e}"[0] in "25" else "") if narrow else NullFormatter()
    )
    _legend(ax)
    return None


def surprisal(ax: Axes, result: Result, model: str | None = None, loss: str | None = None) -> None:
    """The share of mass beyond each surprisal, in the data and as the model expects it."""
    audits = _audits(result, model)
    if not any(map(_drawn, audits.values())):
        return _nothing(ax, "No audit: it needs the whole distribution")
    least, deepest = 0.1, 1.0
    for (name, audit), (colour, marker, _) in zip(audits.items(), _styles(), strict=False):
        x = -math.log(10) * np.array([bucket.log10_high for bucket in audit.buckets])
        observed, expected = np.cumsum([(b.observed, b.expected) for b in audit.buckets[::-1]], axis=0)[::-1].T
        seen = (observed > 0) & np.isfinite(x)
        least, deepest = min(least, observed[seen].min(initial=1)), max(deepest, x[seen].max(initial=0))
        ax.plot(x[seen], observed[seen], color=colour, marker=marker, ms=4, lw=1.2, label=_text(name))
        ax.plot(x[expected > 0], expected[expected > 0], color=colour, ls=":", lw=1.4)
    ax.plot([], [], color="#555555", ls=":", label="what each expects")
    ax.set(xlim=(-deepest / 50, deepest * 1.1), xlabel="surprisal, nats")
    ax.set(yscale="log", ylim=(least / 30, 1.6), ylabel="share at least this surprising")
    _legend(ax)
    return None


def _intervals(ax: Axes, labels: list[str], series: dict[str, list[Estimate | None]]) -> None:
    """One row for each label, with a mark and an interval for each series."""
    series = {name: values for name, values in series.items() if any(values)}
    drawn = False
    for index, ((name, values), (colour, marker, _)) in enumerate(zip(series.items(), _styles(), strict=False)):
        rows = np.arange(len(labels)) + 0.3 * (index - (len(series) - 1) / 2)
        ax.plot([], [], color=colour, marker=marker, ms=5, label=name)
        for row, value in zip(rows, values, strict=True):
            if value and math.isfinite(value.mean):
                ax.plot([value.low, value.high], [row, row], color=colour, lw=1.5)
                ax.plot(value.mean, row, color=colour, marker=marker, ms=5)
                drawn = True
            elif value:
                word = "undefined" if math.isnan(value.mean) else f"{value.mean}"
                place, side = (0.02, "left") if value.mean < 0 else (0.98, "right")
                ax.text(place, row, word, transform=ax.get_yaxis_transform(), ha=side, va="center", color=colour)
    ax.set_yticks(range(len(labels)), labels, fontsize=8)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.locator_params(axis="x", nbins=5)
    if not drawn:
        ax.set_xticks([])
    _legend(ax)


def _chosen(loss: str | None, names: list[str]) -> str:
    if loss is not None and loss not in names:
        raise CalibrantError(f"the result has no loss {quote(loss)}; choose from {', '.join(names)}")
    return loss or names[0]


def losses(ax: Axes, result: Result, model: str | None = None, loss: str | None = None) -> None:
    """Each model's raw loss beside its calibrated loss."""
    loss = _chosen(loss, list(result.settings["losses"]))
    items = [item.losses[loss] for item in result.models.values()]
    labels = list(map(_text, short_names(result.models).values()))
    _intervals(ax, labels, {"raw": [item.raw for item in items], "calibrated": [item.calibrated for item in items]})
    ax.set_xlabel(f"{_text(loss)} loss (lower is better)")


def differences(ax: Axes, result: Result, model: str | None = None, loss: str | None = None) -> None:
    judged = [item for item in result.comparisons if item.difference and model in (None, item.a, item.b)]
    if not judged:
        return _nothing(ax, "No pair of models to compare")
    loss = _chosen(loss, list(dict.fromkeys(item.loss for item in judged)))
    items = [item for item in judged if item.loss == loss]
    calibrated = [item.difference if item.basis == "calibrated" else None for item in items]
    ax.axvline(0, color="#555555", lw=0.8)
    short = short_names(result.models)
    labels = [f"{_text(short[item.a], 16)} − {_text(short[item.b], 16)}" for item in items]
    _intervals(ax, labels, {"raw": [item.raw_difference for item in items], "calibrated": calibrated})
    ax.set_xlabel(f"difference in {_text(loss)}\n(below 0 favours the first)")
    return None


def cumulative(ax: Axes, scores: Mapping[str, Scores]) -> None:
    """The paper's plot: each model's mass on the target's likeliest outcomes."""
    weights = [record_of(item).columns.weights for item in scores.values() if isinstance(item, Scores)]
    target = weights[0] if len(weights) == len(scores) > 0 else None
    if target is None or any(other is None or not np.array_equal(other, target) for other in weights):
        raise CalibrantError(
            "the cumulative plot needs {name: Scores} on the same distinct outcomes, with counts or probs"
        )
    order = np.argsort(-target, kind="stable")
    ranks = np.unique(np.geomspace(1, len(order), 400).round().astype(int))
    curves = {_text(name): np.exp(item.logprob) for name, item in scores.items()}
    ax.plot(ranks, np.cumsum(target[order])[ranks - 1] / target.sum(), color="#999999", lw=3, label="the target")
    for (name, mass), (colour, _, dashes) in zip(curves.items(), _styles(), strict=False):
        ax.plot(ranks, np.cumsum(mass[order])[ranks - 1], color=colour, ls=dashes, label=name)
    ax.set(xscale="log", ylim=(0, 1.02), xlabel="outcomes, the target's likeliest first", ylabel="cumulative mass")
    _legend(ax)


def curves(ax: Axes, names: LossLike | Iterable[LossLike]) -> None:
    """Each loss against probability, scaled so that the shapes can be compared."""
    q = np.geomspace(1e-8, 1, 400)
    chosen = map(find_loss, [names] if isinstance(names, str | Loss) else names)
    for loss, (colour, _, dashes) in zip({item.name: item for item in chosen}.values(), _styles(), strict=False):
        values, (low, high) = loss(np.log(q)), loss(np.log([0.5, 1e-4]))
        ax.plot(q, (values - low) / (high - low), color=colour, ls=dashes, label=_text(loss.name))
    ax.set(xscale="log", xlabel="probability given to the outcome")
    ax.set(ylim=(-0.7, 2.4), ylabel="loss, scaled to 0 at 0.5 and 1 at 1e-4")
    _legend(ax)


_OF_RESULTS = {"reliability": reliability, "surprisal": surprisal, "losses": losses, "differences": differences}


def plot(
    kind: Kind,
    source: Result | Mapping[str, Scores] | LossLike | Iterable[LossLike] = DEFAULT_LOSSES,
    *,
    ax: Axes | None = None,
    model: str | None = None,
    loss: str | None = None,
) -> Figure:
    """Draw on `ax`, or on a new figure, and return the figure.

    "reliability", "surprisal", "losses" and "differences" take an Evaluation, and may be narrowed to one `model` or
    `loss` (by default the first). "cumulative" takes `{name: Scores}` with counts or probs. "curves" takes losses.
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
        _OF_RESULTS[kind](axes, source, model, loss)
    elif isinstance(source, Mapping):
        cumulative(axes, source)
    else:
        curves(axes, cast(Iterable[LossLike], source))
    axes.spines[["top", "right"]].set_visible(False)
    figure = axes.get_figure(root=True)
    assert figure is not None
    if own and kind in ("losses", "differences"):
        figure.set_figheight(1.15 + 0.3 * max(len(axes.get_yticks()), 2))
    return figure
