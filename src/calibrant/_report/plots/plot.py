"""`plot`, and the plots of the result on all the data."""

import math
from collections.abc import Iterable, Mapping
from typing import Literal, TypeAlias, cast, get_args

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.losses import DEFAULT_LOSSES, Loss, LossLike, loss as find_loss
from calibrant._core.results import Audit, Bucket, Result
from calibrant._core.scores import Scores
from calibrant._report.formatting import look_up_metric, shorten_names
from calibrant._report.plots.drawing import (
    BLUE,
    GREY,
    LIGHT_GREY,
    clip_ratios,
    cycle_styles,
    draw_intervals,
    draw_legend,
    draw_placeholder,
    escape_label,
    label_ratio_axis,
    select_loss,
    select_models,
)
from calibrant._report.plots.slice_plots import draw_classes, draw_slices, validate_field
from calibrant._report.screen.subjects import Subjects
from calibrant._report.sections import ranking

PlotKind: TypeAlias = Literal[
    "ranking",
    "size",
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
_KINDS_WITH_ROWS = ("ranking", "losses", "differences", "slices", "classes")  # whose height goes by their rows
_MIN_BUCKET_MASS = 1e-4
_MAX_HORIZONTAL_LINES = 3
_NO_AUDIT = "No audit: it needs the whole distribution"


def plot(
    kind: PlotKind,
    source: Result | Mapping[str, Scores] | LossLike | Iterable[LossLike] = DEFAULT_LOSSES,
    *,
    ax: Axes | None = None,
    model: str | None = None,
    loss: str | None = None,
    by: str | None = None,
) -> Figure:
    """Draw one plot, and return its Matplotlib figure.

    Args:
        kind: What to draw. "ranking" is each model's gap to the leader. "size" is its KL, or its loss, against its
            size, and "checkpoints" is the loss against the number in its name. "reliability" is observed over
            predicted frequency against probability, and "surprisal" is the share of outcomes beyond each surprisal.
            "losses" is the raw and the calibrated loss, and "differences" is the paired differences. "slices" and
            "classes" show the results of `by`. "cumulative" is each model's probability on the target's likeliest
            outcomes, and "curves" is each loss against probability.
        source: An `Evaluation`. For "cumulative" it is `{name: Scores}` with counts or probs, and for "curves" it is
            one or more losses.
        ax: The axes to draw on. By default a new figure is made.
        model: The one model to show in "reliability", "surprisal", "differences", "slices" or "classes". By default
            "classes" shows the first, and the others show all.
        loss: The loss to show in "losses", or the loss or metric in "differences" or "slices". By default the first.
        by: The field to show in "slices". By default the first.
    """
    kinds = get_args(PlotKind)
    if kind not in kinds:
        raise CalibrantError(f"unknown plot {quote(kind)}; choose from {', '.join(kinds)}")
    needs_result = kind not in ("cumulative", "curves")
    if needs_result != isinstance(source, Result) or (kind == "cumulative") != isinstance(source, Mapping):
        raise CalibrantError(
            f"the {kind} plot cannot be drawn from a {type(source).__name__}; see help(calibrant.plot)"
        )
    axes = Figure(figsize=(5.2, 3.7), layout="constrained").subplots() if ax is None else ax
    if isinstance(source, Result):
        _draw_result(axes, kind, source, model=model, loss=loss, by=by)
    elif isinstance(source, Mapping):
        _draw_cumulative(axes, source)
    else:
        _draw_curves(axes, cast(Iterable[LossLike], source))
    axes.spines[["top", "right"]].set_visible(False)
    figure = axes.get_figure(root=True)
    assert figure is not None
    if ax is None and kind in _KINDS_WITH_ROWS:
        figure.set_figheight(1.15 + 0.3 * max(len(axes.get_yticks()), 2))
    return figure


def _draw_result(
    ax: Axes, kind: PlotKind, result: Result, *, model: str | None, loss: str | None, by: str | None
) -> None:
    """Draw one kind of plot of a result."""
    if by is not None:
        validate_field(result, by)
    match kind:
        case "ranking":
            _draw_ranking(ax, result)
        case "size":
            _draw_size(ax, result)
        case "checkpoints":
            _draw_checkpoints(ax, result)
        case "reliability":
            _draw_reliability(ax, _select_audits(result, model), result.settings["tolerance"])
        case "surprisal":
            _draw_surprisal(ax, _select_audits(result, model))
        case "losses":
            _draw_losses(ax, result, loss)
        case "differences":
            _draw_differences(ax, result, model=model, loss=loss)
        case "slices":
            draw_slices(ax, result, model=model, loss=loss, by=by)
        case "classes":
            draw_classes(ax, result, model)


def _draw_ranking(ax: Axes, result: Result) -> None:
    """Draw each model's gap to the leader."""
    if len(result.ranking) < 2:
        draw_placeholder(ax, "No models to rank")
        return
    series = {
        label: [rank.behind_best if rank.could_be_best is could_be_best else None for rank in result.ranking]
        for label, could_be_best in (("could be best", True), ("beaten", False))
    }
    labels = shorten_names(result.models)
    ax.axvline(0, color=GREY, lw=0.8)
    draw_intervals(ax, [escape_label(labels[rank.name], 24) for rank in result.ranking], series, dodge=False)
    ax.set_xlabel(f"{escape_label(ranking.describe_criterion(result))} behind the best")


def _draw_size(ax: Axes, result: Result) -> None:
    """Draw what the models are ranked by against their sizes, with each name beside its mark."""
    subjects = Subjects(result)
    sizes = {name: model.size.bytes for name, model in result.models.items() if model.size}
    points = [
        (rank, sizes[rank.name]) for rank in subjects.ranks if rank.name in sizes and math.isfinite(rank.value.mean)
    ]
    if not points:
        draw_placeholder(ax, "No model has a size and a finite figure")
        return
    unit, unit_name = (1e9, "GB") if max(size for _, size in points) >= 1e9 else (1e6, "MB")
    for rank, size in points:
        ax.plot([size / unit] * 2, [rank.value.low, rank.value.high], color=BLUE, lw=1.5)
        ax.plot(size / unit, rank.value.mean, color=BLUE, marker="o", ms=5)
        label = escape_label(subjects.labels[rank.name], 20)
        ax.annotate(label, (size / unit, rank.value.mean), xytext=(6, 2), textcoords="offset points", fontsize=9)
    if subjects.are_copies and all(rank.value.mean > 0 for rank, _ in points):
        ax.set_yscale("log")
        ax.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
        ax.yaxis.set_minor_formatter(LogFormatter(labelOnlyBase=False, minor_thresholds=(1, 0.4)))
    left, right = ax.get_xlim()
    ax.set_xlim(left, right + 0.2 * (right - left))  # room for the name of the largest
    criterion = escape_label(ranking.describe_criterion(result))
    reference = (
        f" from {escape_label(subjects.labels[subjects.reference])}"
        if subjects.reference and subjects.are_copies
        else ""
    )
    ax.set(xlabel=f"size, {unit_name}", ylabel=criterion + reference)


def _draw_checkpoints(ax: Axes, result: Result) -> None:
    """Draw the loss against the number in the models' names. A few other models are drawn as horizontal lines."""
    checkpoints = ranking.find_checkpoints(result)
    if not checkpoints:
        draw_placeholder(ax, "No three models whose names differ only in a number")
        return
    steps = [step for step, _ in checkpoints]
    ax.plot(steps, [rank.value.mean for _, rank in checkpoints], color=BLUE, lw=1.2)
    for step, rank in checkpoints:
        # The bar is the interval of the gap to the leader, moved onto the value. `behind_best` is signed so that
        # higher is worse, and `harm` turns that back to the metric's own sign.
        gap = look_up_metric(result, rank.loss).harm(rank.behind_best)
        ax.plot([step, step], [rank.value.mean + end - gap.mean for end in (gap.low, gap.high)], color=BLUE, lw=1.2)
        ax.plot(step, rank.value.mean, color=BLUE, marker="o", ms=5.5, mfc=BLUE if rank.could_be_best else "white")
    for label, fill in (("could be best", BLUE), ("beaten", "white")):
        ax.plot([], [], color=BLUE, marker="o", mfc=fill, ls="", label=label)

    numbered = {rank.name for _, rank in checkpoints}
    others = [rank for rank in result.ranking if rank.name not in numbered and math.isfinite(rank.value.mean)]
    labels = shorten_names(result.models)
    for rank, (colour, _, dashes) in zip(others[:_MAX_HORIZONTAL_LINES], cycle_styles(skip=1), strict=False):
        ax.axhline(rank.value.mean, color=colour, ls=dashes, lw=1.2, label=escape_label(labels[rank.name]))
    ax.set_xlabel("number in the name (bars are for the gap to the best)")
    ax.set_ylabel(escape_label(ranking.describe_criterion(result)))
    ax.locator_params(axis="x", integer=steps[-1] - steps[0] > 1)
    draw_legend(ax)


def _select_audits(result: Result, model: str | None) -> dict[str, Audit]:
    """Return, by name, the audit of `model` or else of every model that has one."""
    return {name: audit for name in select_models(result, model) if (audit := result.models[name].calibration)}


def _select_buckets(audit: Audit) -> list[Bucket]:
    """Return the buckets that are worth plotting, which never include the one for probability 0.

    Each holds a draw, or enough mass to matter, or has a ratio that is known within a factor of ten. Being flagged is
    not enough: against a target that is known exactly, even the lightest bucket may be flagged.
    """

    def is_informative(bucket: Bucket) -> bool:
        has_mass = bucket.count > 0 or max(bucket.observed, bucket.expected) > _MIN_BUCKET_MASS
        return has_mass or bucket.ratio.low < bucket.ratio.high < 10 * bucket.ratio.low

    return [bucket for bucket in audit.buckets if bucket.log10_high > -math.inf and is_informative(bucket)]


def _compute_log_odds(bucket: Bucket) -> float:
    """Return a bucket's place on the x-axis: log10(q / (1 - q)), with q the geometric mean of its ends.

    That is about log10 q for small q, and it spreads out the buckets near 1.
    """
    is_open_below = bucket.log10_low == -math.inf  # Such a bucket stands one decade under its top.
    middle = bucket.log10_high - 1 if is_open_below else (bucket.log10_high + bucket.log10_low) / 2
    return middle - math.log10(1 - 10**middle)


def _format_probability_tick(log_odds: float) -> str:
    """Return the label for a tick at these base-10 log-odds, which is the probability that they stand for."""
    is_whole = log_odds == round(log_odds)  # as ticks are, unless the axis is very short
    if log_odds < -2 and is_whole:
        return f"1e{log_odds:.0f}"
    if log_odds < -300:  # 10**-log_odds would soon overflow.
        return f"{10 ** (log_odds % 1):.3g}e{math.floor(log_odds)}"
    digits = max(round(log_odds), 1) + (0 if is_whole else 1)  # Log-odds of 3 need three digits, for 0.999.
    return f"{1 / (1 + 10**-log_odds):.{digits}g}"


def _draw_counts(ax: Axes, positions: Array, buckets: list[Bucket]) -> None:
    """Write the buckets' counts along the bottom, for at most about 30 of them."""
    stride = 1 + len(buckets) // 30
    transform = ax.get_xaxis_transform()
    for x, bucket in zip(positions[::stride], buckets[::stride], strict=True):
        count = f"{bucket.count:,.0f}"
        ax.text(x, 0.02, count, transform=transform, rotation=90, ha="center", fontsize=6.5, color="#444444")


def _draw_reliability(ax: Axes, audits: Mapping[str, Audit], tolerance: float) -> None:
    """Draw observed over expected mass against probability."""
    if not any(map(_select_buckets, audits.values())):
        draw_placeholder(ax, _NO_AUDIT)
        return
    ax.axhspan(1 - tolerance, 1 + tolerance, color=LIGHT_GREY, lw=0, label=f"within {tolerance:.0%}")
    in_view = [1 - 2 * tolerance, 1 + 2 * tolerance]
    for (name, audit), (colour, marker, dashes) in zip(audits.items(), cycle_styles(), strict=False):
        buckets = _select_buckets(audit)
        if not buckets:
            continue
        x = np.array([_compute_log_odds(bucket) for bucket in buckets])
        mean, low, high = clip_ratios([bucket.ratio for bucket in buckets])
        occupied = np.array([bucket.ratio.mean > 0 for bucket in buckets])
        flagged = np.array([bucket.status == "outside" for bucket in buckets])
        in_view += mean[occupied | flagged].tolist()
        if len(audits) <= 3:  # More bands would hide one another.
            ax.fill_between(x, low, high, color=colour, alpha=0.15, lw=0)
        label = escape_label(name)
        ax.plot(
            x[occupied],
            mean[occupied],
            color=colour,
            ls=dashes,
            marker=marker,
            mfc="white",
            ms=4.5,
            lw=1.2,
            label=label,
        )
        ax.plot(x[flagged], mean[flagged], color=colour, ls="", marker=marker, ms=5.5)
        if len(audits) == 1 and not math.isnan(buckets[0].count):
            _draw_counts(ax, x, buckets)

    lowest, highest = max(min(in_view), 0.01), max(in_view)
    ax.set(yscale="log", ylim=(lowest / 2.2, highest * 1.6), ylabel="observed / predicted")
    has_counts = bool(ax.texts)
    ax.set_xlabel("probability given (filled marks are flagged" + ("; figures are counts)" if has_counts else ")"))
    ax.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    ax.xaxis.set_major_formatter(lambda log_odds, _: _format_probability_tick(log_odds))
    label_ratio_axis(ax.yaxis, narrow=highest / lowest < 20)
    draw_legend(ax)


def _draw_surprisal(ax: Axes, audits: Mapping[str, Audit]) -> None:
    """Draw the share of mass beyond each surprisal, in the data and as the model expects it."""
    if not any(map(_select_buckets, audits.values())):
        draw_placeholder(ax, _NO_AUDIT)
        return
    min_share = 0.1
    max_surprisal = 1.0
    for (name, audit), (colour, marker, _) in zip(audits.items(), cycle_styles(), strict=False):
        surprisal = -math.log(10) * np.array([bucket.log10_high for bucket in audit.buckets])
        rarest_first = [(bucket.observed, bucket.expected) for bucket in reversed(audit.buckets)]
        observed, expected = np.cumsum(rarest_first, axis=0)[::-1].T
        shown = (observed > 0) & np.isfinite(surprisal)
        min_share = min(min_share, observed[shown].min(initial=1))
        max_surprisal = max(max_surprisal, surprisal[shown].max(initial=0))
        ax.plot(surprisal[shown], observed[shown], color=colour, marker=marker, ms=4, lw=1.2, label=escape_label(name))
        ax.plot(surprisal[expected > 0], expected[expected > 0], color=colour, ls=":", lw=1.4)
    ax.plot([], [], color=GREY, ls=":", label="what each expects")
    ax.set(xlim=(-max_surprisal / 50, max_surprisal * 1.1), xlabel="surprisal, nats")
    ax.set(yscale="log", ylim=(min_share / 30, 1.6), ylabel="share at least this surprising")
    draw_legend(ax)


def _draw_losses(ax: Axes, result: Result, loss: str | None) -> None:
    """Draw each model's raw loss beside its calibrated loss."""
    loss = select_loss(loss, list(result.settings["losses"]))
    values = [model.losses[loss] for model in result.models.values()]
    labels = [escape_label(label) for label in shorten_names(result.models).values()]
    draw_intervals(
        ax, labels, {"raw": [each.raw for each in values], "calibrated": [each.calibrated for each in values]}
    )
    ax.set_xlabel(f"{escape_label(loss)} loss (lower is better)")


def _draw_differences(ax: Axes, result: Result, *, model: str | None, loss: str | None) -> None:
    """Draw the raw and the calibrated difference of each pair, or of each pair that includes `model`."""
    pairs = [pair for pair in result.comparisons if pair.difference and model in (None, pair.a, pair.b)]
    if not pairs:
        draw_placeholder(ax, "No pair of models to compare")
        return
    loss = select_loss(loss, list(dict.fromkeys(pair.loss for pair in pairs)))
    pairs = [pair for pair in pairs if pair.loss == loss]
    series = {
        "raw": [pair.raw_difference for pair in pairs],
        "calibrated": [pair.difference if pair.basis == "calibrated" else None for pair in pairs],
    }
    labels = {name: escape_label(label, 16) for name, label in shorten_names(result.models).items()}
    ax.axvline(0, color=GREY, lw=0.8)
    draw_intervals(ax, [f"{labels[pair.a]} − {labels[pair.b]}" for pair in pairs], series)
    side = "above" if look_up_metric(result, loss).higher_is_better else "below"
    ax.set_xlabel(f"difference in {escape_label(loss)}\n({side} 0 favours the first)")


def _draw_cumulative(ax: Axes, scores: Mapping[str, Scores]) -> None:
    """Draw each model's mass on the target's likeliest outcomes, as the paper does."""
    # The target is the true distribution, which every model's scores must hold as their weights.
    weights = [each.columns.weights for each in scores.values() if isinstance(each, Scores)]
    target = weights[0] if len(weights) == len(scores) > 0 else None
    if target is None or any(other is None or not np.array_equal(other, target) for other in weights):
        raise CalibrantError(
            "the cumulative plot needs {name: Scores} on the same distinct outcomes, with counts or probs"
        )
    order = np.argsort(-target, kind="stable")
    ranks = np.unique(np.geomspace(1, len(order), 400).round().astype(int))
    ax.plot(ranks, np.cumsum(target[order])[ranks - 1] / target.sum(), color="#999999", lw=3, label="the target")
    for (name, model_scores), (colour, _, dashes) in zip(scores.items(), cycle_styles(), strict=False):
        mass = np.exp(model_scores.logprob)
        ax.plot(ranks, np.cumsum(mass[order])[ranks - 1], color=colour, ls=dashes, label=escape_label(name))
    ax.set(xscale="log", ylim=(0, 1.02), xlabel="outcomes, the target's likeliest first", ylabel="cumulative mass")
    draw_legend(ax)


def _draw_curves(ax: Axes, losses: LossLike | Iterable[LossLike]) -> None:
    """Draw each loss against probability, scaled so that the shapes can be compared."""
    q = np.geomspace(1e-8, 1, 400)
    by_name = {loss.name: loss for loss in map(find_loss, [losses] if isinstance(losses, str | Loss) else losses)}
    for (name, loss), (colour, _, dashes) in zip(by_name.items(), cycle_styles(), strict=False):
        at_half, at_rare = loss(np.log([0.5, 1e-4]))
        scaled = (loss(np.log(q)) - at_half) / (at_rare - at_half)
        ax.plot(q, scaled, color=colour, ls=dashes, label=escape_label(name))
    ax.set(xscale="log", xlabel="probability given to the outcome")
    ax.set(ylim=(-0.7, 2.4), ylabel="loss, scaled to 0 at 0.5 and 1 at 1e-4")
    draw_legend(ax)
