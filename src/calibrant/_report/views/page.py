"""The HTML views: a self-contained page, and a fragment for notebooks. Jinja escapes every piece of text."""

import base64
import io
import platform
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata

import jinja2

from calibrant._core.results import Result
from calibrant._report.blocks import Plot, Section, Sentences
from calibrant._report.formatting import sanitise
from calibrant._report.screen.compose import compose_screen
from calibrant._report.sections import guide
from calibrant._report.sections.build import build_sections


@cache
def _load_template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("calibrant._report.views", "templates")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(kind=lambda block: type(block).__name__, data_url=_render_data_url)
    return environment.get_template(name)


def _render_data_url(block: Plot) -> str:
    """Return a plot as the data URL of an SVG image. Inside an image, nothing in it can run or be fetched."""
    from calibrant._report.plots.plot import plot

    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = plot(source=block.result, **block.arguments)
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _list_settings(title: str, settings: Mapping[str, object]) -> Sentences:
    """Return settings as a titled block, with each value beside its key."""

    def format_setting(value: object) -> str:
        return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)

    return Sentences(
        [(sanitise(key), sanitise(format_setting(value))) for key, value in settings.items()], sanitise(title)
    )


def _build_settings(result: Result) -> Section:
    """Return the settings of the result and of each model, and the versions that are installed."""
    versions = {"python": platform.python_version()}
    for package in ("numpy", "scipy", "numba", "pyarrow", "torch", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    blocks = [
        _list_settings("", {**result.settings, "confidence": result.confidence}),
        *(_list_settings(name, model.settings) for name, model in result.models.items() if model.settings),
        _list_settings("Installed where this page was written", versions),
    ]
    return Section("settings", "Settings and versions", blocks)


def render_page(result: Result) -> str:
    """Return the report as one page that needs no other file."""
    sections = [*build_sections(result, "report"), _build_settings(result)]
    return _load_template("page.html").render(
        title=guide.make_title(result),
        screen=compose_screen(result),
        sections=sections,
        gate=result.gate,
        in_notebook=False,
    )


def render_fragment(result: Result) -> str:
    """Return the report without its plots and quotations, for Jupyter."""
    sections = [section for section in build_sections(result, "report") if section.fallback_tables is None]
    return _load_template("fragment.html").render(
        screen=compose_screen(result), sections=sections, gate=result.gate, in_notebook=True
    )
