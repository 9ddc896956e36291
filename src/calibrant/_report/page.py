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

from calibrant._core.results import Audit, Comparison, Result
from calibrant._report import numbers, tables, where, words

if TYPE_CHECKING:
    from calibrant._report.plots import Kind

_SHOWN_BUCKETS = 6
_SHOWN_PAIRS = 3
_ROWS = 40


@cache
def _template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("calibrant._report", "templates")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(shown=numbers.safe, percent=numbers.percent, span=words.span, number=numbers.number)
    return environment.get_template(name)


def _shared(result: Result) -> dict[str, Any]:
    return {
        "result": result,
        "verdicts": list(words.verdicts(result)),
        "sources": words.sources(result),
        "levels": words.levels(result),
        "summary": tables.summary(result, numbers.short_names(result.models)),
        "where": where.all_tables(result, numbers.short_names(result.models), _ROWS, every=False),
        "audits": tables.all_audits(result, _ROWS),
    }


def fragment(result: Result) -> str:
    """The verdict and the tables, for Jupyter."""
    return _template("fragment.html").render(_shared(result))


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


def _audit(result: Result, name: str, title: str, audit: Audit) -> dict[str, Any]:
    """Its table and its plots."""
    of_data = audit is result.models[name].calibration
    own = replace(result, models={name: replace(result.models[name], calibration=audit)})
    figures = [(f"Reliability of {name}: observed over expected mass", _picture("reliability", own))]
    if of_data:
        figures.append((f"Surprisal under {name}, observed and expected", _picture("surprisal", own)))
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


def _moved(result: Result) -> list[Comparison]:
    """The pairs with the first model that differ most, each under its first loss."""
    first, pairs = next(iter(result.models)), dict[str, Comparison]()
    for item in result.comparisons:
        if item.a == first and item.most_different:
            pairs.setdefault(item.b, item)
    return sorted(pairs.values(), key=lambda item: -abs(item.most_different[0].difference))[:_SHOWN_PAIRS]


def page(result: Result) -> str:
    shared = _shared(result)
    compared = dict.fromkeys(item.loss for item in result.comparisons if item.difference)
    figures = [(f"Paired differences in {loss}", _picture("differences", result, loss=loss)) for loss in compared]
    figures += [
        (f"Raw and calibrated {loss} loss", _picture("losses", result, loss=loss)) for loss in result.settings["losses"]
    ]
    audits = [
        _audit(result, name, *titled)
        for name, model in result.models.items()
        for titled in tables.audits(name, model).items()
    ]
    flagged = {
        name: buckets[:_SHOWN_BUCKETS]
        for name, model in result.models.items()
        if (buckets := words.flagged(model.calibration))
    }
    shared["fields"], shared["moved"] = [_slices(result, field) for field in where.fields_of(result)], _moved(result)
    shared["classes"] = [
        {
            "tables": where.class_tables(name, model.classes, _ROWS),
            "figures": [(f"Classes of {name}", _picture("classes", result, name))],
        }
        for name, model in result.models.items()
        if model.classes
    ]
    return _template("page.html").render(
        shared, figures=figures, audits=audits, flagged=flagged, versions=dict(_versions())
    )
