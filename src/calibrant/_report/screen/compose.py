"""The first screen, put together so that it fits a terminal of 24 lines and 80 columns."""

import math
import textwrap
from dataclasses import replace

from calibrant._analysis.calibration.cost import is_miscalibrated_by_class
from calibrant._core.results import Result
from calibrant._report.blocks import Plot, Screen
from calibrant._report.nouns import describe_sample
from calibrant._report.screen.answer import write_answer
from calibrant._report.screen.notes import list_notes, suggest_next_step
from calibrant._report.screen.subjects import Subjects
from calibrant._report.screen.table import make_tables
from calibrant._report.sections.ranking import find_checkpoints
from calibrant._report.sections.sources import describe_sources

_LINES, _COLUMNS = 24, 80
_MAX_NOTES = 3


def compose_screen(result: Result) -> Screen:
    """Return the first screen. A note that makes a figure untrustworthy always shows, and others while they fit."""
    subjects = Subjects(result)
    answer, tables, next_step = write_answer(subjects), make_tables(subjects), suggest_next_step(subjects)
    lines = sum(math.ceil(len(f"read: {line}") / _COLUMNS) for line in describe_sources(result))
    lines += _count_lines(answer) + sum(2 + len(table.rows) for table in tables)
    lines += 2 + (_count_lines(f"Next: {next_step.text}") if next_step else 0)  # with a blank line and the footer

    notes = list_notes(subjects)
    is_too_long_anyway = lines > _LINES
    shown: list[str] = []
    for note in notes:
        lines += _count_lines(f"Note: {note.summary}")
        has_room = len(shown) < _MAX_NOTES and (lines <= _LINES or is_too_long_anyway)
        if note.importance == "low" or (note.importance == "medium" and not has_room):
            break
        shown.append(note.summary)
    return Screen(
        answer, tables, shown, len(notes) - len(shown), next_step, _describe_data(result), _choose_plot(subjects)
    )


def _count_lines(text: str) -> int:
    return len(textwrap.wrap(text, _COLUMNS, break_on_hyphens=False))


def _describe_data(result: Result) -> str:
    has_intervals = any(
        loss.raw.low < loss.raw.high for model in result.models.values() for loss in model.losses.values()
    )
    return describe_sample(result) + (f"; {100 * result.confidence:g}% intervals." if has_intervals else ".")


def _choose_plot(subjects: Subjects) -> Plot | None:
    """Return the one picture that shows the answer, if there is one."""
    result = subjects.result
    models = [result.models[rank.name] for rank in subjects.ranks]
    if subjects.are_copies and len({model.size for model in models} - {None}) > 1:
        return Plot("Size against distance from the reference", result, {"kind": "size"})
    if subjects.is_ranked and find_checkpoints(result):
        return Plot("The numbered models in order", result, {"kind": "checkpoints"})
    if result.slices:
        return Plot("Each slice, with its interval", result, {"kind": "slices"})
    if len(models) > 1:
        return (
            Plot("How far each model is behind the first", result, {"kind": "ranking"}) if subjects.is_ranked else None
        )
    (model,) = models
    if model.reference and subjects.are_copies:
        against_reference = replace(
            result, models={subjects.ranks[0].name: replace(model, calibration=model.reference.calibration)}
        )
        caption = "The reference's probability over the model's. An exact copy stays at 1."
        return Plot(caption, against_reference, {"kind": "reliability"}) if model.reference.calibration else None
    if model.calibration is None:
        return None
    if is_miscalibrated_by_class(model) and model.calibration.verdict != "miscalibrated":
        return Plot("How often each class occurs, over how often it is predicted", result, {"kind": "classes"})
    caption = (
        f"How often {subjects.nouns.outcomes} occur, over how often they are predicted. A calibrated model stays at 1."
    )
    return Plot(caption, result, {"kind": "reliability"})
