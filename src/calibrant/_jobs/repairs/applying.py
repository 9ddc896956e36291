"""`calibrant apply`: a file of predictions, written again with the probabilities that a map makes of them."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import ReadOptions
from calibrant._calibration.logit_map import LogitMap, align_to_classes, floor_notes
from calibrant._core.class_groups import read_binary_classes
from calibrant._core.provenance import Provenance
from calibrant._core.totals import Origin
from calibrant._files import names, writing
from calibrant._files.open.streams import InputFile, open_input
from calibrant._files.scores import arrays, candidates, classes
from calibrant._files.scores.reader import ReadRequest
from calibrant._files.scores.servers import responses
from calibrant._files.scores.servers.choices import collect_answers
from calibrant._files.scores.source import NO_FIXED_CLASSES
from calibrant._files.scores.tables import open_score_table
from calibrant._files.tabular.arrays import ARRAY_FORMATS, read_arrays
from calibrant._files.tabular.chooser.arrays import choose_output
from calibrant._files.tabular.chooser.classes import choose_unlabelled_output
from calibrant._files.tabular.chooser.sample import SourceSample
from calibrant._files.tabular.frames import Frame, TableFile
from calibrant._files.tabular.layout import has_header
from calibrant._files.tabular.numbers import NumberParser, is_list
from calibrant._files.tabular.roles import Roles
from calibrant._logits.rows import refuse_bad_rows
from calibrant._logits.scoring import probabilities_to_logits

_TABLE_OPTIONS = {"column", "values", "decimal"}
_BEFORE_REPAIR = "_before_repair"
_NAME_OF_LOGS = re.compile(r"^(logit|log_?prob|logp|score)(s?)(?![a-z])", re.IGNORECASE)


def apply_to_file(mapping: LogitMap, name: str, output: Path, options: ReadOptions) -> Origin:
    """Write a file's repaired probabilities to `output`, and return how it was read."""
    with open_input(name, options) as file:
        if options.candidates:
            origin = _apply_to_candidates(mapping, file, output)
        elif arrays.recognises(file):
            origin = _apply_to_arrays(mapping, file, output)
        elif responses.recognises(file):
            origin = _apply_to_responses(mapping, file, output)
        else:
            origin = _apply_to_table(mapping, file, output)
    return origin.merge(Origin(floor_notes(mapping)))


def _repair(mapping: LogitMap, logits: Array) -> Array:
    """Return the probabilities under a map, and refuse a row that is no distribution."""
    probabilities = np.exp(mapping.apply(logits))
    is_bad = np.isnan(probabilities).any(axis=-1).reshape(-1)
    refuse_bad_rows(is_bad, np.arange(len(is_bad)), logits)
    return np.asarray(probabilities)


def _name_probabilities(name: str) -> str:
    """Return the name for probabilities that take the place of logits, such as `prob_cat` for `logit_cat`."""
    return _NAME_OF_LOGS.sub(r"prob\2", name)


def _apply_to_table(mapping: LogitMap, file: InputFile, output: Path) -> Origin:
    options = file.read_options
    options.refuse_unused(_TABLE_OPTIONS | file.options_used)
    table = open_score_table(file)
    roles = choose_unlabelled_output(SourceSample(table, (), open_score_table), mapping.classes or ())
    if len(roles.values) == 1 and not is_list(table.head.columns[roles.values[0]]):
        roles = _name_positive_class(roles, mapping)
    mapping, notes = align_to_classes(mapping, roles.classes)
    renamed = {name: _name_probabilities(name) if roles.kind == "logits" else name for name in roles.values}
    # A map changes the top probability, and with biases the predicted class too.
    derived = names.CONFIDENCE if mapping.biases is None else (*names.PREDICTED, *names.CONFIDENCE)
    if stale := names.find_columns([name for name in table.head.columns if name not in renamed], derived):
        renamed |= {name: name + _BEFORE_REPAIR for name in stale}
        notes += (f"{names.listing(stale)} is of the unrepaired model, so its name ends with {_BEFORE_REPAIR}.",)
    if taken := [new for name, new in renamed.items() if new != name and new in table.head.columns]:
        raise CalibrantError(
            f"it has a column {quote(taken[0])} already; remove that, or name the predictions with --column"
        )
    parser = NumberParser(options.decimal, table.decimal)

    def repair(frame: Frame) -> dict[str, pa.Array]:
        logits, _ = classes.read_logits(frame, roles, parser)
        try:
            probabilities = _repair(mapping, logits)
        except CalibrantError as error:
            raise CalibrantError(f"{classes.describe_start(frame)}{error}") from None
        if len(roles.values) > 1:
            return dict(zip(roles.values, map(pa.array, probabilities.T), strict=True))
        if is_list(frame.columns[roles.values[0]]):
            return {roles.values[0]: pa.FixedSizeListArray.from_arrays(probabilities.ravel(), len(roles.classes))}
        return {roles.values[0]: pa.array(probabilities[:, 1])}

    _rewrite(table, output, repair, renamed)
    return Origin(notes, source=_describe(table, roles))


def _name_positive_class(roles: Roles, mapping: LogitMap) -> Roles:
    """Return the roles of a binary classifier's one column with the map's classes, of which its name must give one."""
    known, (column,) = mapping.classes or (), roles.values
    if (
        mapping.biases is None
        or len(known) != 2
        or read_binary_classes(known)
        or not read_binary_classes(roles.classes)
    ):
        return roles
    named = [name for name in known if re.search(rf"(^|[\W_]){re.escape(name)}$", column, re.IGNORECASE)]
    if not named:
        raise CalibrantError(
            f"it is not clear whether {quote(column)} is of {quote(known[0])} or of {quote(known[1])}; rename the "
            "column after its class, and pass --values positive"
        )
    positive = max(named, key=len)  # as "not_spam" ends with "spam" too
    return replace(roles, classes=(known[known[0] == positive], positive))


def _describe(table: TableFile, roles: Roles) -> Provenance:
    scores = " to ".join(dict.fromkeys((roles.values[0], roles.values[-1])))
    return Provenance(table.format, {"scores": scores}, classes.describe_output(roles) if roles.classes else None)


def _rewrite(
    table: TableFile, output: Path, repair: Callable[[Frame], dict[str, pa.Array]], renamed: Mapping[str, str]
) -> None:
    """Write a table with the columns that `repair` gives for each frame in place of its own, or after them."""

    def rename(row: Mapping[str, object]) -> dict[str, object]:
        return {renamed.get(name, name): value for name, value in row.items()}

    if not (table.file.is_json and table.file.is_json_lines and writing.is_json_lines(output)):
        writing.write_table(
            output, (rename(frame.columns | repair(frame)) for frame in table.frames()), table.delimiter
        )
        return
    # Each line is read again, as a frame does not keep nested objects, or which keys a line lacks.
    records = map(json.loads, filter(str.strip, table.file.lines()))
    changes = (row for frame in table.frames() for row in pa.table(repair(frame)).to_pylist())
    pairs = zip(records, changes, strict=True)
    writing.write_json_lines(
        output, (rename(record | row) if isinstance(record, dict) else row for record, row in pairs)
    )


def _apply_to_candidates(mapping: LogitMap, file: InputFile, output: Path) -> Origin:
    """Write each item's probability within its set. Only the sets and the scores are held in memory."""
    file.read_options.refuse_unused({"candidates", "item_column", *_TABLE_OPTIONS, *file.options_used})
    if mapping.biases is not None or mapping.floor is not None:
        raise CalibrantError(f"{NO_FIXED_CLASSES}; fit one without")
    options = replace(file.read_options, mask_column="none", document_column="none", weight_column="none")
    table = open_score_table(replace(file, read_options=options))
    roles = candidates.choose_roles(table, (), labelled=False)
    sets = candidates.CandidateSets.of(candidates.read_rows(table, replace(roles, items=None), ReadRequest()))
    probabilities = np.empty(len(sets.order))
    for chosen, logits, is_item in sets.iterate_blocks():
        probabilities[sets.order[sets.find_positions(chosen, is_item)]] = _repair(mapping, logits)[is_item]
    name = roles.values[0] if roles.kind == "prob" else "probability"
    if name != roles.values[0] and name in table.head.columns:
        raise CalibrantError(f"it has a column {quote(name)} already; remove or rename that")

    def repair(frame: Frame) -> dict[str, pa.Array]:
        return {name: pa.array(probabilities[frame.start : frame.start + len(frame)])}

    _rewrite(open_score_table(file), output, repair, {})
    return Origin(source=_describe(table, roles))


def _apply_to_arrays(mapping: LogitMap, file: InputFile, output: Path) -> Origin:
    file.read_options.refuse_unused({"column", "values"})
    others = read_arrays(file)
    if (roles := choose_output(others, file.read_options)) is None:
        raise CalibrantError(f"none of {names.listing(others)} holds logits or probabilities; name it with --column")
    (name,) = roles.values
    values = others.pop(name)
    written = name if roles.kind == "prob" and has_header(name) else "probs"
    if written in others:
        raise CalibrantError(f"it has an array {quote(written)} already; remove that, or name it with --column")

    def repair() -> Iterator[Array]:
        for rows in arrays.slice_into_chunks(values, small=True):
            try:
                yield _repair(
                    mapping, probabilities_to_logits(values[rows])[0] if roles.kind == "prob" else values[rows]
                )
            except CalibrantError as error:
                raise CalibrantError(f"counting from row {rows.start}, {error}" if rows.start else str(error)) from None

    writing.write_arrays(output, written, values.shape, repair(), others)
    unit = "probabilities" if roles.kind == "prob" else "logits"
    return Origin(source=Provenance(file.described(ARRAY_FORMATS[file.kind]), {"scores": name}, unit))


def _apply_to_responses(mapping: LogitMap, file: InputFile, output: Path) -> Origin:
    """Write a table of each response's id and probabilities. Those are blank if it failed, or lists no choice."""
    file.read_options.refuse_unused({"choices", *file.options_used})
    choices = file.read_options.list_choices() or list(mapping.classes or ())
    answers = collect_answers((reply for _, reply in responses.read_replies(file)), choices)
    mapping, notes = align_to_classes(mapping, choices)
    failed = list(dict.fromkeys(reply_id for reply_id in answers.failed_ids if reply_id not in answers.ids))
    probabilities = np.vstack((_repair(mapping, answers.logits), np.zeros((len(failed), len(choices)))))
    is_blank = np.append(answers.masses.sum(axis=1) == 0, np.ones(len(failed), bool))
    columns = {
        f"prob_{choice}": pa.array(column, mask=is_blank)
        for choice, column in zip(choices, probabilities.T, strict=True)
    }
    writing.write_table(output, [{"id": pa.array([*answers.ids, *failed], pa.string()), **columns}])
    if is_blank.any():
        notes += (f"{is_blank.sum():,} response(s) failed or list none of the choices, and are left blank.",)
    if censored := np.count_nonzero(~answers.is_listed.all(axis=1) & ~is_blank[: len(answers.ids)]):
        notes += (
            f"{censored:,} response(s) do not list every choice. One that is not listed gets 0, or the map's floor.",
        )
    unit = f"renormalised over {names.listing(choices)}"
    return Origin(
        notes, source=Provenance(file.described(answers.server), {"scores": "the first token's top_logprobs"}, unit)
    )
