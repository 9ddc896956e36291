"""The lines that say how each source was read."""

from dataclasses import replace

from calibrant._core.provenance import Provenance
from calibrant._core.results import Result
from calibrant._report.formatting import join_names, sanitise


def describe_source(source: Provenance) -> str:
    """Return one line on how a file was read: its format, the roles of its columns, and what was left out."""
    parts = [f"{source.name}, as {source.format}" if source.name else source.format]
    parts += [f"{role} from {column}" for role, column in source.columns.items()]
    if source.unit:
        parts.insert(2 if "scores" in source.columns else 1, source.unit)  # after the scores' column, or the format
    if source.weights:
        parts.append(f"weighted by {source.weights}")
    if source.left_out:
        parts.append("left out: " + ", ".join(f"{what} ({count:,})" for what, count in source.left_out.items()))
    line = sanitise("; ".join(parts))
    return f"{line}. Data: {describe_source(source.data)}" if source.data else line


def describe_sources(result: Result) -> list[str]:
    """Return how the models' scores were read. Those that were read alike share a line, and so does their data."""
    sources = {name: model.source for name, model in result.models.items() if model.source}
    data = {source.data and describe_source(source.data) for source in sources.values()}
    shared_data = data.pop() if len(data) == 1 else None
    names_by_line: dict[str, list[str]] = {}
    for name, source in sources.items():
        line = describe_source(replace(source, data=None) if shared_data else source)
        names_by_line.setdefault(line, []).append(sanitise(name))
    lines = [
        line if len(names) == len(result.models) else f"{join_names(names)}: {line}"
        for line, names in names_by_line.items()
    ]
    if shared_data:
        lines[-1] += f". Data: {shared_data}"
    return lines
