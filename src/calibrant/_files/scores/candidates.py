"""Reading a long table of candidates, in which the rows that share a column are one choice among their items."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from calibrant._analysis.metrics import RECOMMENDER_METRICS
from calibrant._base.arrays import Array, factorise, find_runs, hash_labels, log, splitmix64
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.merging import merge
from calibrant._core.class_groups import BINARY_LABELS
from calibrant._core.columns import CANDIDATES_DIGEST
from calibrant._core.fields import SliceFields
from calibrant._core.provenance import Provenance
from calibrant._core.totals import Origin
from calibrant._files.scores.reader import ReadRequest
from calibrant._files.scores.tables import open_score_table
from calibrant._files.tabular.chooser.candidates import choose_candidate_roles
from calibrant._files.tabular.chooser.sample import SourceSample, normalise_label
from calibrant._files.tabular.fields import FieldReader, find_slice_columns
from calibrant._files.tabular.frames import Frame, TableFile
from calibrant._files.tabular.numbers import NumberParser
from calibrant._files.tabular.roles import Roles
from calibrant._files.tabular.rows import RowReader
from calibrant._files.tabular.targets import Checklist, read_ids
from calibrant._logits.predictions import Predictions

_CHUNK_LOGITS = 1 << 21
_MIN_WIDTH = 4  # A width of 2 would halve the Brier score of some sets and not of others.
_SAMPLED_SHARE = 0.5  # Sets that list less of all the items than this are taken for samples.


class CandidateRows(NamedTuple):
    """Rows of the table, in its own order."""

    # By role: sets, items, scores, labels, documents and weights. The last three, and the items, may be missing.
    columns: dict[str, Array]
    fields: dict[str, Array]
    statistics: dict[str, Array]
    origin: Origin
    kind: str | None  # of the scores, if it is stated


def choose_roles(table: TableFile, later_files: Sequence[str], *, labelled: bool) -> Roles:
    return choose_candidate_roles(SourceSample(table, later_files, open_score_table), labelled=labelled)


def read_rows(table: TableFile, roles: Roles, request: ReadRequest) -> Iterator[CandidateRows]:
    """Yield each frame's rows."""
    fields = FieldReader(table, request.slice_request, roles.outcomes, roles.columns)
    rows = RowReader(table, roles, 0, find_slice_columns(table.head, request.slice_request), request.needs.columns)
    notes = rows.note_unused_columns()
    parser = NumberParser(table.file.read_options.decimal, table.decimal)
    (name,) = roles.values
    for frame in rows.frames():
        scores = frame.numbers(name, parser)
        frame.refuse(name, ~(scores < np.inf), "is no score; give a number, or -inf to mask the item")
        if roles.kind == "prob":
            frame.refuse(
                name, (scores < 0) & (scores > -np.inf), "is no probability; if it is a logit, pass --values logits"
            )
        columns = {
            "sets": frame.labels(roles.sets or ""),
            "items": frame.labels(roles.items) if roles.items else None,
            "scores": -scores if roles.kind == "nll" else scores,
            "labels": _read_labels(frame, roles, request.checklist),
            "documents": rows.read_documents(frame),
            "weights": rows.read_sample_weights(frame),
        }
        source = rows.take_provenance(None, scores=name, sets=roles.sets, items=roles.items)
        used = roles.options_used | table.file.options_used | ({"targets"} if request.checklist else set())
        yield CandidateRows(
            {role: column for role, column in columns.items() if column is not None},
            dict(request.slice_fields(fields.read_required(frame), (len(frame),)).fields),
            rows.read_statistics(frame),
            Origin(notes, source=source, options_used=used),
            roles.kind,
        )


def _read_labels(frame: Frame, roles: Roles, checklist: Checklist | None) -> Array | None:
    """Return a mask of the rows whose item came, by a column of labels or by a table of targets."""
    if checklist is not None:
        targets = checklist.targets
        if roles.items is None:
            raise CalibrantError(f"it is not clear which column holds the items of {targets.name}; pass --item-column")
        ids = roles.sets if roles.sets in targets.columns else targets.choose_ids(["id"])[1]
        label = roles.items if roles.items in targets.columns else targets.choose_labels(ids or "", None)
        rows = targets.find_rows(read_ids(frame, roles.sets or ""), ids or "")
        came = np.asarray(pc.equal(read_ids(frame, roles.items), read_ids(targets.table.head, label).take(rows)))
        checklist.tick(rows[came], ids or "")
        return came
    if roles.outcomes is None:
        return None
    labels, codes = factorise(frame.labels(roles.outcomes))
    signs = np.array([BINARY_LABELS.get(normalise_label(label), -1) for label in labels])[codes]
    frame.refuse(
        roles.outcomes, signs < 0, "is not 1 for the item that came, or 0 for another; graded labels are not read"
    )
    return np.asarray(signs == 1)


@dataclass(frozen=True, eq=False)
class CandidateSets:
    """All the rows of a source, sorted so that each set's are together, with any item that came first."""

    rows: CandidateRows  # in the source's order
    order: Array
    starts: Array  # of each set in that order
    sizes: Array
    logits: Array  # in that order
    is_scaled: bool  # whether the scores are known to be logits or probabilities

    @classmethod
    def of(cls, parts: Iterable[CandidateRows]) -> "CandidateSets":
        rows = _concatenate(list(parts))
        columns = rows.columns
        keys = hash_labels(columns["sets"])
        order = np.lexsort((~columns["labels"], keys)) if "labels" in columns else np.argsort(keys, kind="stable")
        starts, sizes = find_runs(keys[order])
        scores = columns["scores"][order]
        probabilities = np.where(np.isneginf(scores), 0.0, scores)
        adds_up = probabilities.min() >= 0 and (np.abs(np.add.reduceat(probabilities, starts) - 1) < 0.011).all()
        are_probabilities = rows.kind == "prob" or (rows.kind is None and adds_up)
        # Probabilities that are each of their own item, as of a click, give no distribution over the set.
        is_scaled = adds_up if are_probabilities else rows.kind is not None
        sets = cls(rows, order, starts, sizes, log(probabilities) if are_probabilities else scores, bool(is_scaled))
        sets.refuse(np.isneginf(np.maximum.reduceat(sets.logits, starts)), "has every item masked; remove it")
        return sets

    def first_of_each(self, column: Array) -> Array:
        """Return each set's value of a column in its first row."""
        return np.asarray(column[self.order[self.starts]])

    def refuse(self, bad: Array, why: str) -> None:
        """Refuse the first of the sets at which a mask is true, if there is one."""
        if bad.any():
            raise CalibrantError(
                f"the set {quote(self.first_of_each(self.rows.columns['sets'])[np.argmax(bad)])} {why}"
            )

    def iterate_blocks(self) -> Iterator[tuple[Array, Array, Array]]:
        """Yield sets of like size as (their numbers, their logits padded with -inf, a mask of what is not padding)."""
        widths = 1 << np.ceil(np.log2(np.maximum(self.sizes, _MIN_WIDTH))).astype(np.int64)
        for width in np.unique(widths):
            members = np.flatnonzero(widths == width)
            width = max(self.sizes[members].max(), _MIN_WIDTH)
            for chosen in np.array_split(members, min(-(-len(members) * width // _CHUNK_LOGITS), len(members))):
                is_item = np.arange(width) < self.sizes[chosen, None]
                logits = np.full(is_item.shape, -np.inf)
                logits[is_item] = self.logits[self.find_positions(chosen, is_item)]
                yield chosen, logits, is_item

    def find_positions(self, chosen: Array, is_item: Array) -> Array:
        """Return where the entries of a block lie in `order`."""
        return np.asarray((self.starts[chosen, None] + np.arange(is_item.shape[1]))[is_item])


def _concatenate(parts: list[CandidateRows]) -> CandidateRows:
    if not parts:
        raise CalibrantError("its mask leaves out every row; check it, or pass --mask-column none")

    def join(tables: list[dict[str, Array]]) -> dict[str, Array]:
        return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}

    columns, fields, statistics, origins, kinds = map(list, zip(*parts, strict=True))
    return CandidateRows(join(columns), join(fields), join(statistics), reduce(merge, origins), kinds[0])


def to_predictions(sets: CandidateSets, request: ReadRequest) -> Iterator[Predictions]:
    """Yield the sets as predictions whose target is the first column, once they are known to be sound."""
    if request.slice_request.classes:
        raise CalibrantError("sets of candidates have no fixed classes to audit; leave out --by class")
    rows = sets.rows
    columns = rows.columns
    positives = np.add.reduceat(columns["labels"][sets.order].astype(np.int64), sets.starts)
    sets.refuse(
        positives == 0, "has no item that came; add that item, with the score -inf if the model did not rank it"
    )
    sets.refuse(
        positives > 1,
        "has several items that came; make a set for each of them, and name the user with --document-column",
    )
    documents = columns.get("documents", columns["sets"])
    for name, column in {"document": documents, **rows.fields}.items():
        differs = column[sets.order] != np.repeat(sets.first_of_each(column), sets.sizes)
        why = (
            f"has more than one {name}; that must describe the whole set, as what goes by the item that came is biased"
        )
        sets.refuse(np.logical_or.reduceat(differs, sets.starts), why)
    digests = {CANDIDATES_DIGEST: _checksum_items(sets)} if "items" in columns else {}
    origin = rows.origin.merge(_describe(sets))
    for chosen, logits, _ in sets.iterate_blocks():
        first = sets.order[sets.starts[chosen]]
        yield Predictions(
            logits=logits,
            targets=np.zeros(len(chosen), np.int64),
            documents=documents[first],
            weights=columns["weights"][first] if "weights" in columns else None,
            outcomes=columns["items"][first].astype(str).astype(object) if "items" in columns else None,
            digests={kind: checksums[chosen] for kind, checksums in digests.items()},
            statistics={name: values[first] for name, values in rows.statistics.items()},
            is_padded=True,
            misses=np.isneginf(logits[:, 0]),
            slice_fields=SliceFields(
                {name: column[first] for name, column in rows.fields.items()}, request.slice_request
            ),
            origin=origin,
        )
        origin = Origin(task=origin.task, metrics=origin.metrics, has_arbitrary_scale=origin.has_arbitrary_scale)


def _checksum_items(sets: CandidateSets) -> Array:
    """Return a checksum of each set's name and items, and refuse a set that lists an item twice."""
    columns = sets.rows.columns
    pairs = splitmix64(hash_labels(columns["sets"]) + splitmix64(hash_labels(columns["items"])))
    ordered = np.sort(pairs)
    if (repeats := ordered[1:][ordered[1:] == ordered[:-1]]).size:
        row = np.argmax(pairs == repeats[0])
        raise CalibrantError(
            f"the set {quote(columns['sets'][row])} lists the item {quote(columns['items'][row])} twice; keep one"
        )
    return np.asarray(np.add.reduceat(pairs[sets.order], sets.starts) >> np.uint64(44), np.float64)


def _describe(sets: CandidateSets) -> Origin:
    """Return what the scores are and how many items a set has, with a note if those are a sample of all the items."""
    columns = sets.rows.columns
    unmasked = np.add.reduceat((sets.logits > -np.inf).astype(np.int64), sets.starts)
    among = " to ".join(dict.fromkeys((f"{unmasked.min():,}", f"{unmasked.max():,}")))
    notes = []
    if "items" in columns:
        n_items = len(np.unique(hash_labels(columns["items"])))
        among += f" of {n_items:,} items"
        if np.median(unmasked) < _SAMPLED_SHARE * n_items:
            notes.append(
                f"These figures are on sampled candidates: {among} in a set. Ranking all the items would give worse "
                "ones, and could put the models in another order."
            )
    else:
        among += " items"
        notes.append(
            f"These figures are among each set's {among}. If those are sampled, all the items give worse ones."
        )
    unit = f"{'a distribution' if sets.is_scaled else 'no stated scale'} over {among}"
    return Origin(
        tuple(notes),
        source=Provenance("", unit=unit),
        task="recommender",
        metrics=RECOMMENDER_METRICS,
        has_arbitrary_scale=not sets.is_scaled,
    )
