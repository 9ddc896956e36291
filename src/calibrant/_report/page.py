"""The HTML views: a self-contained page, and tables for notebooks. Jinja escapes every piece of text."""

from __future__ import annotations

import base64
import io
import platform
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib import metadata
from typing import TYPE_CHECKING, Any

import jinja2

from calibrant._core.results import Audit, Result
from calibrant._report import audit_words, guide, numbers, ranking, tables, where, words

if TYPE_CHECKING:
    from calibrant._report.plots import Kind

_SHOWN_BUCKETS = 6
_DRAWN = 4  # models whose audits and classes get plots
_ROWS = 40


@cache
def _template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("calibrant._report", "templates")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        shown=numbers.safe, percent=numbers.percent, span=audit_words.span, number=numbers.number
    )
    return environment.get_template(name)


def _shared(result: Result) -> dict[str, Any]:
    short = numbers.short_names(result.models)
    return {
        "result": result,
        "gates": words.gate_lines(result),
        "ranking": ranking.table(result, short) if len(short) > 1 else None,
        "verdicts": words.verdicts(result),
        "steps": guide.next_steps(result),
        "sources": words.sources(result),
        "levels": words.levels(result),
        "summary": tables.summary(result, short, explained=True),
    }


def fragment(result: Result) -> str:
    """The verdict and the tables, for Jupyter."""
    sliced = where.all_tables(result, numbers.short_names(result.models), _ROWS, every=False)
    return _template("fragment.html").render(_shared(result), where=sliced, audits=tables.all_audits(result, _ROWS))


def _picture(
    kind: Kind, result: Result, model: str | None = None, loss: str | None = None, by: str | None = None
) -> str:
    """A plot as an SVG data address. Inside an image, nothing in it can run or be fetched."""
    from calibrant._report.plots import plot

    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        plot(kind, result, model=model, loss=loss, by=by).savefig(
            buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _versions() -> Iterator[tuple[str, str]]:
    yield "python", platform.python_version()
    for package in ("numpy", "scipy", "numba", "pyarrow", "torch", "transformers"):
        for found in list(metadata.distributions(name=package))[:1]:
            yield package, found.version


def _audit(result: Result, name: str, title: str, audit: Audit, *, drawn: bool) -> dict[str, Any]:
    """Its table and any plots."""
    of_data, figures = audit is result.models[name].calibration, []
    own = replace(result, models={name: replace(result.models[name], calibration=audit)})
    if drawn:
        figures.append((f"Reliability of {name}: observed over expected mass", _picture("reliability", own)))
    if drawn and of_data:
        figures.append((f"Surprisal (-ln q) under {name}, observed and expected", _picture("surprisal", own)))
    return {"table": tables.audit(title, audit, _ROWS), "figures": figures, "of_data": of_data}


def _slices(result: Result, field: where.Field) -> dict[str, Any]:
    found = where.slice_tables(result, field, numbers.short_names(result.models), _ROWS, every=True)
    audits = ((item, name, model.calibration) for item in field.slices for name, model in item.models.items())
    flagged = [
        tables.audit(f"Audit of {name} where {field.name} is {where.label(item)}", audit, _ROWS)
        for item, name, audit in audits
        if audit and audit.verdict == "miscalibrated"
    ]
    figures = [(f"By {field.name}", _picture("slices", result, by=field.name))]
    return {"name": field.name, "tables": found, "figures": figures, "audits": flagged[:_SHOWN_BUCKETS]}


def _drawn(result: Result) -> list[str]:
    """The leaders, and the first model, which is the baseline."""
    names = [item.name for item in result.ranking]
    first = next(iter(result.models))
    return names[:_DRAWN] if first in names[:_DRAWN] else [*names[: _DRAWN - 1], first]


def _of_ranking(result: Result) -> Iterator[tuple[str, str]]:
    if ranking.numbered(result):
        yield "The numbered models in order", _picture("checkpoints", result)
    if len(result.models) > 2:
        yield "How far each model is behind the best", _picture("ranking", result)


def _of_losses(result: Result) -> Iterator[tuple[str, str]]:
    leader = result.ranking[0].name if len(result.models) > _DRAWN else None
    pairs = (item for item in result.comparisons if item.difference and leader in (None, item.a, item.b))
    for loss in dict.fromkeys(item.loss for item in pairs):
        yield f"Paired differences in {loss}", _picture("differences", result, leader, loss)
    for loss in result.settings["losses"]:
        yield f"Raw and calibrated {loss} loss", _picture("losses", result, loss=loss)


def page(result: Result) -> str:
    drawn, models = _drawn(result), {item.name: result.models[item.name] for item in result.ranking}
    audits = [
        _audit(result, name, *titled, drawn=name in drawn)
        for name, model in models.items()
        for titled in tables.audits(name, model).items()
    ]
    classes = [
        {
            "tables": where.class_tables(name, model.classes, _ROWS),
            "figures": [(f"Classes of {name}", _picture("classes", result, name))] if name in drawn else [],
        }
        for name, model in models.items()
        if model.classes
    ]
    flagged = {name: audit_words.flagged(models[name].calibration)[:_SHOWN_BUCKETS] for name in drawn}
    return _template("page.html").render(
        _shared(result),
        title=guide.title(result),
        about=guide.about(result),
        of_ranking=guide.of_ranking(result),
        terms=guide.of_verdict(result),
        last_resort=guide.last_resort(result),
        ranking_figures=list(_of_ranking(result)),
        figures=list(_of_losses(result)),
        fields=[_slices(result, field) for field in where.fields_of(result)],
        moved=where.most_moved(result),
        diverging={name: found for name in drawn if (found := models[name].reference) and found.divergences},
        classes=classes,
        audits=audits,
        flagged={name: buckets for name, buckets in flagged.items() if buckets},
        versions=dict(_versions()),
    )
