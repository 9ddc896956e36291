"""`calibrant calibrate` without data: a map from a file of logits, or from a table of a classifier's predictions."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain

import numpy as np

from calibrant._base.errors import CalibrantError
from calibrant._calibration.logit_map import LogitMap
from calibrant._core.batch import Origin
from calibrant._core.class_groups import by_number
from calibrant._files import arrays, class_columns, classes, tables
from calibrant._files.streams import opened
from calibrant._jobs.sources import Source

_NO_OUTPUT = (
    "without --data, the source must be an .npz or .npy file of logits with targets, or a table of a classifier's "
    "predictions with the true labels"
)


def map_of_file(
    source: Source, fit: Callable[..., LogitMap], groups: Mapping[str, str] | None
) -> tuple[LogitMap, Origin]:
    """`fit` is `LogitMap.fit` with its other options. The origin says how the file was read."""
    if source.has_backend:
        raise CalibrantError(_NO_OUTPUT)
    with opened(source.where, source.how) as file:
        if arrays.recognises(file):
            if (whole := arrays.whole_output(file, arrays.read_arrays(file))) is None:
                raise CalibrantError(_NO_OUTPUT)
            pairs = ((whole.logits(part), whole.targets[part]) for part in arrays.chunks(whole.output, small=True))
            return fit(pairs, class_groups=groups), Origin(whole.notes, source=whole.source)
        table = class_columns.as_rows(tables.table_in(file))
        if (predictions := class_columns.find(table)) is None:
            raise CalibrantError(_NO_OUTPUT)
        names, frames = classes.rows_of(table, predictions)
        first, groups_by_number = next(frames), None if groups is None else by_number(np.array(names, object), groups)
        made = fit(((rows.logits, rows.targets) for rows in chain([first], frames)), class_groups=groups_by_number)
    named = made.biases is not None and len(predictions.columns) > 1
    return replace(made, classes=tuple(names) if named else None), first.origin
