"""A report for a pull request or a model card: the first screen, and then the rest folded away."""

import html
import re
from collections.abc import Iterator

from calibrant._base.ownership import MARKDOWN_MARK
from calibrant._core.results import Result
from calibrant._report.blocks import Block, Note, Screen, Section, Sentences, TextTable
from calibrant._report.screen.compose import compose_screen
from calibrant._report.sections import guide
from calibrant._report.sections.build import build_sections


def _escape(text: str) -> str:
    """Return text that Markdown leaves alone."""
    escaped = re.sub(r"([\\`*_\[\]<>|$&~#])", r"\\\1", text)
    return _break_links(escaped)


def _break_links(text: str) -> str:
    """Put an invisible word joiner into what GitHub acts on even if it is escaped: `@name`, `#1`, links and emoji."""
    return re.sub(r"(@|(?<!&)#(?=\d)|:(?=//|[\w\\+-]+:)|(?i:www)(?=\.))", r"\1&#8288;", text)


def _render_block(block: Block) -> Iterator[str]:
    """Yield a block's paragraphs. Markdown has no plots and no shaded text."""
    if isinstance(block, Section):
        yield from _render_section(block)
    elif isinstance(block, TextTable):
        if block.title:
            yield f"#### {_escape(block.title)}"
        rule = ["---" if index < block.label_columns else "--:" for index in range(len(block.header))]
        rows = [map(_escape, block.header), rule, *(map(_escape, row) for row in block.rows)]
        yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
    elif isinstance(block, Sentences):
        items = (f"**{_escape(label)}**: {_escape(text)}" if label else _escape(text) for label, text in block.rows)
        yield "\n".join(f"- {item}" for item in items)
    elif isinstance(block, Note):
        # The comment ends any list before the command, which would otherwise be read as part of its last item.
        yield f"[//]: #\n\n    {block.text}" if block.is_command else _escape(block.text)


def _render_section(section: Section) -> list[str]:
    """Return a section's paragraphs. Its quotations of the data give way to tables."""
    blocks = section.blocks if section.fallback_tables is None else section.fallback_tables
    paragraphs = [paragraph for block in blocks for paragraph in _render_block(block)]
    if not paragraphs or not section.title:
        return paragraphs
    if section.folded or section.key not in ("", "gate"):
        # Markdown's escapes do not apply inside HTML, and its mentions still do.
        title = _break_links(html.escape(section.title))
        return [f"<details><summary>{title}</summary>", *paragraphs, "</details>"]
    return [f"### {_escape(section.title)}", *paragraphs]


def _render_screen(screen: Screen, gate: list[str]) -> Iterator[str]:
    yield from gate
    yield f"**{_escape(screen.answer)}**"
    for table in screen.tables:
        yield from _render_block(table)
    for note in screen.notes:
        yield f"Note: {_escape(note)}"
    if step := screen.next_step:
        yield from ("Next:", *_render_block(step)) if step.is_command else [f"Next: {_escape(step.text)}"]
    yield _escape(screen.sample)


def render_markdown(result: Result) -> str:
    """Return the report as GitHub's Markdown."""
    sections = build_sections(result, "report")
    gate = [paragraph for section in sections if section.key == "gate" for paragraph in _render_section(section)]
    details = [paragraph for section in sections if section.key != "gate" for paragraph in _render_section(section)]
    title = f"## {_escape(guide.make_title(result))}"
    return "\n\n".join([title, MARKDOWN_MARK, *_render_screen(compose_screen(result), gate), *details]) + "\n"
