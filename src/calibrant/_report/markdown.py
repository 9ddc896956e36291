"""A report for a pull request or a model card: the answer first, and the other tables folded away."""

import re
from collections.abc import Iterable, Iterator

from calibrant._core.results import Result
from calibrant._report import guide, numbers, ranking, tables, where, words
from calibrant._report.text_table import TextTable

_MOST_ROWS, _SHOWN_ROWS = 60, 12
_AUDITED = 10  # models, so that it fits in a comment


def _text(value: str) -> str:
    """GitHub also acts on `@name` and `#1` after it has taken escapes out, so a joiner parts those."""
    return re.sub(r"(@|#(?=\d))", r"\1&#8288;", re.sub(r"([\\`*_\[\]<>|$&~#])", r"\\\1", value))


def _table(table: TextTable) -> Iterator[str]:
    rule = ["---" if index < table.labels else "--:" for index in range(len(table.header))]
    rows = [map(_text, table.header), rule, *(map(_text, row) for row in table.rows)]
    yield f"### {_text(table.title)}"
    yield "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _list(title: str | None, rows: Iterable[tuple[str | None, str]]) -> list[str]:
    items = [f"- {'' if label is None else f'**{_text(label)}**: '}{_text(text)}" for label, text in rows]
    return [*([f"### {title}"] if title else []), "\n".join(items)] if items else []


def _folded(title: str, blocks: Iterable[str]) -> list[str]:
    return [f"<details><summary>{title}</summary>", *blocks, "</details>"]


def _answer(result: Result) -> Iterator[str]:
    short = numbers.short_names(result.models)
    yield from (f"## {_text(guide.title(result))}", *_list(None, guide.about(result)))
    if result.gate is not None:
        yield from _list(f"Gate {'passed' if result.gate else 'not passed'}", words.gate_lines(result))
    if len(result.models) > 1:
        yield from _table(ranking.table(result, short))
        yield _text(guide.of_ranking(result))
    curve = ranking.curve(result)
    yield from _list("Verdict", [*([("curve", curve)] if curve else []), *words.verdicts(result)])
    yield from _list("Warnings", ((None, numbers.safe(warning)) for warning in result.warnings))
    for table in where.all_tables(result, short, _SHOWN_ROWS, every=False) if len(short) <= words.FEW else ():
        yield from _table(table)
    yield "### Next"
    for step in guide.next_steps(result) or [guide.last_resort(result)]:
        yield _text(step.text) + (f"\n\n    {step.command}" if step.command else "")


def _details(result: Result) -> Iterator[TextTable]:
    yield from tables.summary(result, explained=True)
    yield from where.all_tables(result, {name: name for name in result.models}, _MOST_ROWS, every=True)
    yield from map(tables.moved, where.most_moved(result))
    leading = {item.name for item in result.ranking[:_AUDITED]}
    for name, model in result.models.items():
        if name in leading:
            yield from filter(None, [tables.divergences(name, model.reference)])
            yield from (tables.audit(*titled) for titled in tables.audits(name, model).items())


def markdown(result: Result) -> str:
    details = [block for table in _details(result) for block in _table(table)]
    terms = _folded("What the terms mean", map(_text, guide.of_verdict(result)))
    blocks = [*_answer(result), *terms, *_folded("More tables", [*details, *_list("Sources", words.sources(result))])]
    return "\n\n".join(blocks) + "\n"
