"""The HTML views: a self-contained page, and a fragment for notebooks. Jinja escapes every piece of text."""

import base64
import io
import platform
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import metadata

import jinja2

from calibrant._core.results import Result
from calibrant._report.blocks import Block, Plot, Section, Sentences
from calibrant._report.numbers import safe
from calibrant._report.sections import guide
from calibrant._report.sections.build import sections_of


@cache
def _template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("calibrant._report.views", "templates")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(kind=lambda block: type(block).__name__, drawn=_draw)
    return environment.get_template(name)


def _draw(block: Plot) -> str:
    """Return a plot as an SVG data address. Inside an image, nothing in it can run or be fetched."""
    from calibrant._report.plots.plot import plot

    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = plot(source=block.result, **block.arguments)
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _list_settings(title: str, settings: Mapping[str, object]) -> Sentences:
    def as_text(value: object) -> str:
        return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)

    return Sentences([(safe(key), safe(as_text(value))) for key, value in settings.items()], safe(title))


def _settings_section(result: Result) -> Section:
    """Return the settings of the result and of each model, and the versions that are installed."""
    versions = {"python": platform.python_version()}
    for package in ("numpy", "scipy", "numba", "pyarrow", "torch", "transformers"):
        if (installed := next(iter(metadata.distributions(name=package)), None)) is not None:
            versions[package] = installed.version
    blocks: Sequence[Block] = [
        _list_settings("", {**result.settings, "confidence": result.confidence}),
        *(_list_settings(name, model.settings) for name, model in result.models.items() if model.settings),
        _list_settings("Installed where this page was written", versions),
    ]
    return Section("settings", "All that is needed to run it again", blocks, folded=True)


def page(result: Result) -> str:
    """Return the report as one page that needs no other file."""
    sections = [*sections_of(result, "report"), _settings_section(result)]
    return _template("page.html").render(title=guide.title(result), sections=sections, gate=result.gate, brief=False)


def fragment(result: Result) -> str:
    """Return the report without its plots and quotations, for Jupyter."""
    return _template("fragment.html").render(sections=sections_of(result, "report"), gate=result.gate, brief=True)
