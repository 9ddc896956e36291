"""Cutting the replies of several servers down to what all of them scored, so that they can be paired."""

import re
from dataclasses import replace
from functools import reduce
from itertools import accumulate

import numpy as np

from calibrant._base.arrays import Array, encode_utf8, find_runs, hash_labels
from calibrant._core.breakdown import Breakdown
from calibrant._core.provenance import Provenance
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin

# A tokenizer's own marks for a space or a line break, and a server's for part of a character, do not spell the text.
_NOT_TEXT = re.compile("[\u0120\u010a\u2581\ufffd]")
_MAX_UNSHARED_BYTES = 64  # at the start of a prompt, where each server leaves its own first token unscored


def keep_shared_text(models: dict[str, Scores]) -> dict[str, Scores]:
    """Return only the requests that every run answered and, of their prompts, only the text that every run scored.

    Where something else sets the runs apart, they are returned as they are, and pairing them will refuse them.
    """
    return _align_tokens(_keep_answered_by_all(models))


def _keep_answered_by_all(models: dict[str, Scores]) -> dict[str, Scores]:
    """Return only the documents that every run has, if failed requests account for all the others."""
    keys = {name: hash_labels(np.asarray(scores.columns.documents)) for name, scores in models.items()}
    shared, requested = (len(reduce(combine, keys.values())) for combine in (np.intersect1d, np.union1d))
    answered = {name: len(np.unique(labels)) for name, labels in keys.items()}
    failures = {name: scores.origin.failed for name, scores in models.items()}
    for name, scores in models.items():
        # A batch keeps its failures in a second file, so a request that is missing from the first has failed.
        if scores.origin.source and scores.origin.source.columns.get("documents") == "custom_id":
            failures[name] = max(failures[name], requested - answered[name])
    if not shared or max(answered.values()) - shared > sum(failures.values()):
        return models
    kept = {}
    for name, scores in models.items():
        left_out = answered[name] - shared
        notes = (f"{left_out} document(s) are left out because they failed in another run.",) if left_out else ()
        is_shared = reduce(np.logical_and, (np.isin(keys[name], labels) for labels in keys.values()))
        if left_out:  # What the model expected was summed over the rows that go, too.
            scores = scores.with_totals(spectrum=None, breakdown=Breakdown())
        kept[name] = scores.take(is_shared).merge_origin(Origin(notes, failed=failures[name] - scores.origin.failed))
    return kept


def _spell_token(token: str) -> bytes:
    """Return a token's bytes. OpenAI writes part of a character as in `bytes:\\xe2\\x80`."""
    if not token.startswith("bytes:"):
        return encode_utf8(token)
    return re.sub(rb"\\x([0-9a-f]{2})", lambda match: bytes.fromhex(match[1].decode()), encode_utf8(token[6:]))


def _align_tokens(models: dict[str, Scores]) -> dict[str, Scores]:
    """Return each document from the first place where every run starts a token, with each token's bytes."""
    spellings: dict[str, list[bytes]] = {}
    spans: dict[str, dict[object, range]] = {}  # each document's rows
    for name, scores in models.items():
        documents, tokens = scores.columns.documents, scores.columns.text
        if documents is None or tokens is None or scores.origin.generated:
            return models
        if any(map(_NOT_TEXT.search, set(tokens))):
            return models
        spellings[name] = list(map(_spell_token, tokens))
        spans[name] = {documents[at]: range(at, at + size) for at, size in zip(*find_runs(documents), strict=True)}
    first, *others = models
    if any(spans[name].keys() != spans[first].keys() for name in others):
        return models

    is_kept: dict[str, Array] = {name: np.ones(len(scores), bool) for name, scores in models.items()}
    are_cut_alike = True
    for document in spans[first]:
        pieces = {name: spellings[name][spans[name][document].start : spans[name][document].stop] for name in models}
        are_cut_alike &= all(pieces[name] == pieces[first] for name in others)
        remaining = {name: list(accumulate(map(len, reversed(pieces[name])))) for name in models}  # from the end
        shared = max(set.intersection(*map(set, remaining.values())), default=0)
        shortest, *_, longest = texts = sorted((b"".join(pieces[name]) for name in models), key=len)
        if not shared or not all(map(longest.endswith, texts)) or len(longest) - len(shortest) > _MAX_UNSHARED_BYTES:
            return models
        for name in models:
            n_unshared = sum(length > shared for length in remaining[name])
            is_kept[name][spans[name][document][:n_unshared]] = False
    if are_cut_alike:
        return models

    aligned = {}
    for name, scores in models.items():
        left_out = {"tokens before the text that all runs scored": int(np.count_nonzero(~is_kept[name]))}
        scores = scores.with_columns(nbytes=np.array(list(map(len, spellings[name])), np.float64)).take(is_kept[name])
        source = replace(scores.origin.source or Provenance(""), left_out=left_out)
        aligned[name] = scores.merge_origin(Origin(source=source))
    return aligned
