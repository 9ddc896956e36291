"""The main table of the first screen, and the small ones of slices and classes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from calibrant._analysis.metrics import ECE, KL, LOG_LOSS
from calibrant._core.fields import CLASS, POSITION
from calibrant._core.results import Estimate, ModelResult, Rank, Slice, exponentiate
from calibrant._report.blocks import Row, TextTable
from calibrant._report.formatting import format_size, sanitise, shorten
from calibrant._report.screen.digits import (
    choose_decimals_of_change,
    count_decimals,
    scale,
    write_estimate,
    write_number,
)
from calibrant._report.screen.figures import Statistic, find_headline, list_statistics, make_statistic
from calibrant._report.screen.subjects import MAX_SLICE_LABEL, Contrast, Subjects, contrast_with_reference
from calibrant._report.sections.audit_text import name_flaw
from calibrant._report.sections.slice_text import (
    FieldSlices,
    group_by_field,
    label_slice,
    name_status,
    parse_first_position,
)

_MAX_MODELS = 20  # as rows
_MAX_MODEL_COLUMNS = 4
_MAX_SLICES = 6
_MAX_NAME = 11  # characters of a model's name, where the whole ones do not fit


def make_tables(subjects: Subjects) -> list[TextTable]:
    """Return the main table, and then one for each field that the data was sliced by.

    Each has narrower forms. Names are shortened before a column is given up.
    """
    tables = []
    for whole, short in zip(_list_forms(subjects), _list_forms(replace(subjects, max_name=_MAX_NAME)), strict=True):
        if whole and whole[0].rows and len(whole[0].header) > 1:
            tables.append(_chain([*(form for form in whole if len(form.header) == len(whole[0].header)), *short]))
    return tables


def _list_forms(subjects: Subjects) -> Iterator[list[TextTable]]:
    """Yield the forms of each table, from the widest down."""
    tables = [_compare_pair(subjects, *subjects.pair) if subjects.pair else _list_models(subjects)]
    tables += [_tabulate_slices(subjects, field) for field in group_by_field(subjects.result)]
    if CLASS in subjects.result.settings.get("by", ()):
        tables.append(_tabulate_classes(subjects))
    return ([form.drop_empty_columns() for form in forms] for forms in tables)


def _chain(forms: Sequence[TextTable]) -> TextTable:
    """Return the first table, with each later one as the narrower form of the one before."""
    first, *rest = forms
    return replace(first, narrower=_chain(rest)) if rest else first


def _blank_columns(table: TextTable, *columns: int) -> TextTable:
    rows = [tuple("" if index in columns else cell for index, cell in enumerate(row)) for row in table.rows]
    return replace(table, rows=rows)


def _list_models(subjects: Subjects) -> list[TextTable]:
    """Return a row for each model. They are in the order given unless their ranking means something."""
    result, statistics = subjects.result, list_statistics(subjects)
    if headline := find_headline(subjects):
        statistics = [each for each in statistics if each.label != headline.label]
        if not statistics:
            return []
    leader, *others = ranks = subjects.ranks
    if not subjects.is_ranked:
        ranks = sorted(ranks, key=lambda rank: list(result.models).index(rank.name))
    has_sizes = subjects.are_copies or len({model.size for model in result.models.values()} - {None}) > 1
    # Distances from a reference differ manyfold, and their own intervals show that.
    shows_gaps = subjects.is_ranked and not subjects.are_copies
    shows_doubt = shows_gaps and len(ranks) > _MAX_MODEL_COLUMNS and any(rank.could_be_best for rank in others)
    first = statistics[0]

    def write_gap(rank: Rank) -> str:
        if not shows_gaps or subjects.contrast(result, rank.name, leader.name, subjects.metric).change is None:
            return ""
        return write_estimate(scale(rank.behind_best, 100 if first.unit else 1), with_ends=True)

    def make_variant(intervals: int, shown: Sequence[Statistic], *, with_sizes: bool = has_sizes) -> TextTable:
        def make_row(rank: Rank) -> Row:
            model = result.models[rank.name]
            value, *cells = (each.write(model, with_interval=at < intervals) for at, each in enumerate(shown))
            size = format_size(model.size) if with_sizes else ""
            doubt = ("not known" if rank.reason else "yes" if rank.could_be_best else "no") if shows_doubt else ""
            return subjects.labels[rank.name], size, value, write_gap(rank), *cells, doubt

        labels = [each.label for each in shown]
        header = ("model", "size", labels[0], "gap to leader", *labels[1:], "could be best")
        return TextTable("", header, list(map(make_row, ranks))).truncate(_MAX_MODELS)

    # A table that is too wide loses intervals, then any sizes that are not the point, and then its last figures.
    counts = (len(statistics), 2, 1) if len(ranks) == 1 else (1, 0) if shows_gaps else (1,)
    variants = [make_variant(count, statistics) for count in counts]
    if subjects.are_copies and len(ranks) > 1:
        variants.insert(0, make_variant(len(statistics), statistics))
    for end in range(len(statistics), 0, -1):
        if end == 1 or statistics[end - 1].metric is not ECE:  # which needs the figure that follows it
            variants.append(make_variant(counts[-1], statistics[:end], with_sizes=subjects.are_copies))
    return variants


def _judge(contrast: Contrast, statistic: Statistic) -> str:
    """Return the word for a difference that is shown, or for one that is not."""
    if contrast.change is None or (not contrast.sign and (contrast.reason or not contrast.change.mean)):
        return ""
    is_distance = statistic.metric is not None and statistic.metric.needs_reference
    return (
        ("unclear", "nearer", "further")[contrast.sign]
        if is_distance
        else ("unclear", "better", "worse")[contrast.sign]
    )


def _write_pair(
    statistic: Statistic, model: ModelResult | None, baseline: ModelResult | None, contrast: Contrast
) -> Row:
    """Return the cells of a baseline, a candidate and their difference, with the same decimals."""
    values = [value.mean for each in (baseline, model) if each and (value := statistic.read(each))]
    decimals = None
    if contrast.change and math.isfinite(contrast.change.mean) and not statistic.unit:
        decimals = max([choose_decimals_of_change(contrast.change), *(count_decimals(value, 3) for value in values)])
    cells = [statistic.write(each, decimals=decimals) for each in (baseline, model)]
    return *cells, statistic.write_change(contrast.change), _judge(contrast, statistic)


def _stand_in_for_reference(model: ModelResult | None) -> ModelResult | None:
    """Return what is known of a reference that is not among the models: its log loss, from a model's change in that."""
    if model is None or (change := contrast_with_reference(model).change) is None:
        return None
    loss = model.losses[LOG_LOSS.name]
    mean = Estimate(loss.raw.mean - change.mean)
    losses = {LOG_LOSS.name: replace(loss, raw=mean)}
    return ModelResult(
        observations=model.observations,
        documents=model.documents,
        zero_probability=0,
        censored=0,
        failed=0,
        perplexity=exponentiate(mean),
        bits_per_byte=None,
        losses=losses,
        calibration=None,
        outside_guarantee=0.0,
        settings={},
    )


def _compare_pair(subjects: Subjects, name: str, baseline: str) -> list[TextTable]:
    """Return a row for each figure, with the candidate's change from the baseline."""
    result = subjects.result
    model = result.models[name]
    other = result.models.get(baseline) or _stand_in_for_reference(model)
    rows = []
    for statistic in list_statistics(subjects):
        # A drift from the reference is no merit, so it gets no verdict.
        metric = statistic.metric
        contrast = (
            Contrast(None) if metric is None or metric is KL else subjects.contrast(result, name, baseline, metric)
        )
        rows.append((statistic.label, *_write_pair(statistic, model, other, contrast)))
    if other and model.size and other.size and model.size != other.size:
        rows.append(("size", format_size(other.size), format_size(model.size), "", ""))
    header = ("", subjects.labels[baseline], subjects.labels[name], "change", "")
    return [TextTable("", header, [row for row in rows if any(row[1:])])]


def _tabulate_slices(subjects: Subjects, field: FieldSlices) -> list[TextTable]:
    """Return a field's slices from the worst down. Of many, it has the worst and the best."""
    statistic = make_statistic(subjects.slice_metric, subjects, of_slice=True)
    slices = field.slices
    if subjects.pair:
        header, make_cells = _lay_out_pair(subjects, statistic, *subjects.pair)
        slices = sorted(slices, key=lambda part: _measure_gain(subjects, part))
    elif len(subjects.ranks) == 1:
        header, make_cells = _lay_out_one_model(subjects, statistic)
    else:
        header, make_cells = _lay_out_models(subjects, statistic)
    if field.name == POSITION and len(slices) <= _MAX_SLICES:
        slices = sorted(slices, key=parse_first_position)

    rows = [
        (
            shorten(label_slice(part), MAX_SLICE_LABEL),
            f"{max(model.observations for model in part.models.values()):,}",
            *make_cells(part),
        )
        for part in slices
    ]
    title = sanitise(shorten(field.name, MAX_SLICE_LABEL))
    if len(subjects.ranks) > 1 and not subjects.pair:
        title = f"{'KL' if statistic.metric is KL else statistic.label} by {title}"
    is_partial = len(subjects.ranks) > _MAX_MODEL_COLUMNS
    caption = f"The first {_MAX_MODEL_COLUMNS} of {len(subjects.ranks)} models" if is_partial else ""
    table = TextTable(caption, (title, f"{subjects.nouns.observation}s", *header), rows).truncate(_MAX_SLICES)
    # It can do without the counts, and then without a pair's own figures or the last column.
    narrowest = _blank_columns(table, 1, 2, 3) if subjects.pair else _blank_columns(table, 1, len(table.header) - 1)
    return [table, _blank_columns(table, 1), narrowest]


def _measure_gain(subjects: Subjects, part: Slice) -> float:
    assert subjects.pair is not None
    change = subjects.contrast(part, *subjects.pair, subjects.slice_metric).change
    return -subjects.slice_metric.harm(change).mean if change and not math.isnan(change.mean) else math.inf


_Layout = tuple[Row, Callable[[Slice], Row]]  # some columns' headings, and the function that fills them for a slice


def _lay_out_pair(subjects: Subjects, statistic: Statistic, name: str, baseline: str) -> _Layout:
    drift = make_statistic(KL, subjects)

    def make_cells(part: Slice) -> Row:
        model = part.models.get(name)
        other = part.models.get(baseline) if baseline in subjects.result.models else _stand_in_for_reference(model)
        contrast = subjects.contrast(part, name, baseline, subjects.slice_metric)
        return *_write_pair(statistic, model, other, contrast), drift.write(model)

    return (
        subjects.labels[baseline],
        subjects.labels[name],
        f"change in {statistic.label}",
        "",
        drift.label,
    ), make_cells


def _lay_out_one_model(subjects: Subjects, first: Statistic) -> _Layout:
    name = subjects.ranks[0].name
    others = [each for each in list_statistics(subjects) if each.label != first.label][
        : 2 if subjects.are_copies else 1
    ]

    def make_cells(part: Slice) -> Row:
        model = part.models.get(name)
        flaw = name_flaw(model) if model and not subjects.are_copies else ""
        return first.write(model, with_interval=True), *(each.write(model) for each in others), flaw

    return (first.label, *(each.label for each in others), "audit"), make_cells


def _lay_out_models(subjects: Subjects, statistic: Statistic) -> _Layout:
    names = [rank.name for rank in subjects.ranks]
    shown = names[:_MAX_MODEL_COLUMNS]

    def find_best(part: Slice) -> Iterator[str]:
        for name in names:
            if all(
                subjects.contrast(part, name, other, subjects.slice_metric).sign > 0 for other in names if other != name
            ):
                yield subjects.labels[name]

    def make_cells(part: Slice) -> Row:
        best = next(find_best(part), "none") if subjects.is_ranked and not subjects.are_copies else ""
        return *(statistic.write(part.models.get(name)) for name in shown), best

    return (*(subjects.labels[name] for name in shown), "clear winner"), make_cells


def _tabulate_classes(subjects: Subjects) -> list[TextTable]:
    """Return the classes and groups of classes that are most off, the flagged ones first."""
    models = subjects.result.models
    entries = [
        (name, row)
        for name, model in models.items()
        if model.classes
        for row in (*model.classes.items, *model.classes.groups)
        if row.status != "sparse"
    ]
    entries.sort(key=lambda entry: (entry[1].status != "outside", -abs(entry[1].observed - entry[1].expected)))
    flagged = [(name, row) for name, row in entries if row.status == "outside"]
    groups = {
        row.name
        for model in models.values()
        if model.classes and model.classes.by_frequency
        for row in model.classes.groups
    }
    others = [(name, row) for name, row in entries if row.name not in groups]
    rows = [
        (
            sanitise(shorten(row.name, 2 * MAX_SLICE_LABEL)),
            subjects.labels[name] if len(models) > 1 else "",
            "" if math.isnan(row.count) else write_number(row.count, 0),
            write_estimate(row.ratio, with_ends=True),
            name_status(row) or "unclear",
        )
        for name, row in flagged or others[:_MAX_SLICES]
    ]
    header = ("class", "model", f"{subjects.nouns.observation}s", "observed / predicted", "")
    if len(rows) > _MAX_SLICES:
        rows[_MAX_SLICES - 1 :] = [(f"{len(rows) - _MAX_SLICES + 1:,} more", "", "", "", "")]
    return [TextTable("", header, rows)]
