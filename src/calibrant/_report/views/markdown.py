"""A report for a pull request or a model card: the answer first, and the other tables folded away."""

import html
import re
from collections.abc import Iterator

from calibrant._core.results import Result
from calibrant._report.blocks import Block, Note, Section, Sentences, TextTable
from calibrant._report.sections import guide
from calibrant._report.sections.build import sections_of


def _escape(text: str) -> str:
    """Return text that Markdown leaves alone. GitHub acts on `@name` and `#1` even if escaped, so those are parted."""
    return re.sub(r"(@|#(?=\d))", r"\1&#8288;", re.sub(r"([\\`*_\[\]<>|$&~#])", r"\\\1", text))


def _render(block: Block) -> Iterator[str]:
    """Yield a block's paragraphs. Markdown has no plots and no shaded text."""
    if isinstance(block, Section):
        yield from _render_section(block)
    elif isinstance(block, TextTable):
        if block.title:
            yield f"#### {_escape(block.title)}"
        rule = ["---" if index < block.labels else "--:" for index in range(len(block.header))]
        rows = [map(_escape, block.header), rule, *(map(_escape, row) for row in block.rows)]
        yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
    elif isinstance(block, Sentences):
        items = (f"**{_escape(label)}**: {_escape(text)}" if label else _escape(text) for label, text in block.rows)
        yield "\n".join(f"- {item}" for item in items)
    elif isinstance(block, Note):
        # The comment ends any list before the command, which would otherwise be read as part of its last item.
        yield f"[//]: #\n\n    {block.text}" if block.is_command else _escape(block.text)


def _render_section(section: Section) -> Iterator[str]:
    if section.plain is None:
        paragraphs = [paragraph for block in section.blocks for paragraph in _render(block)]
    else:
        paragraphs = [paragraph for table in section.plain for paragraph in _render(table)]
    if paragraphs and (section.folded or section.plain is not None):
        # Markdown's escapes do not apply inside HTML, and its mentions still do.
        title = re.sub(r"(@|(?<!&)#(?=\d))", r"\1&#8288;", html.escape(section.title))
        yield from (f"<details><summary>{title}</summary>", *paragraphs, "</details>")
    elif paragraphs:
        yield from [f"### {_escape(section.title)}", *paragraphs] if section.title else paragraphs


def markdown(result: Result) -> str:
    """Return the report as GitHub's Markdown."""
    paragraphs = [paragraph for section in sections_of(result, "report") for paragraph in _render(section)]
    return "\n\n".join([f"## {_escape(guide.title(result))}", *paragraphs]) + "\n"
