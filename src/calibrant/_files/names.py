"""The usual names of columns, and how to look a column up by them.

The names are written without case, spaces or punctuation, and each tuple lists the likeliest first.
"""

import re
import shlex
from collections.abc import Collection, Iterable

from calibrant._base.errors import CalibrantError, quote

_PROBABILITY_WORDS = ("prob", "probs", "probability", "p", "q", "likelihood", "lik")
_SURPRISALS = ("nll", "surprisal", "surprise", "loss", "logloss", "neglogprob", "negativeloglikelihood")
PROB = ("prob", "probs", "probability", "probabilities", "p", "q")
# Each name of a column of scores, with what it holds and the base of its logarithm where the name gives one.
SCORES: dict[str, tuple[str, str | None]] = {
    **{
        f"{token}{log}{word}": ("logprob", base)
        for token in ("", "token")
        for log, base in (("log", None), ("ln", "e"), ("log2", "2"), ("log10", "10"))
        for word in _PROBABILITY_WORDS
    },
    "ll": ("logprob", None),
    **{
        f"{word}{unit}": ("nll", base)
        for word in _SURPRISALS
        for unit, base in (("", None), ("nats", "e"), ("bits", "2"))
    },
    **dict.fromkeys(PROB, ("prob", None)),
}
COUNT = ("count", "counts", "freq", "frequency", "occurrences", "weight", "weights", "n")
TARGET_PROB = ("targetprob", "trueprob")  # an outcome's probability under a known target distribution
TEXT = ("text", "outcome", "word", "token", "tokens", "string", "item", "label", "class", "name", "sentence", "tokenid")
_GROUP = ("group", "groupid")
DOCUMENT = ("document", "documents", "documentid", "doc", "docid", "article", "articleid", "sentenceid", *_GROUP)
EXAMPLE = ("exampleid", "sampleid")
ID = ("id", "ids", "rowid", *EXAMPLE)
BYTES = ("nbytes", "numbytes", "bytecount", "bytes")
WEIGHTS = (*(name for name in COUNT if name != "n"), "sampleweight", *TARGET_PROB)
PROSE = ("text", "content", "sentence", "body", "passage", "paragraph", "review", "code", "prompt", "question")

# The names below are those in a table of a classifier's predictions.
_SURELY_TRUE = ("ytrue", "truelabel", "trueclass", "groundtruth", "goldlabel", "gold", "truth", "true", "actual")
TRUE_LABEL = (*_SURELY_TRUE, "target", "targets", "ytest", "y", "label", "labels", "labelid", "labelids", "class")
# A binary classifier's probability of class 1.
POSITIVE = tuple(
    pattern.format(word)
    for word in ("prob", "proba", "probability")
    for pattern in ("y{}", "ypred{}", "{}1", "{}pos", "{}positive", "pos{}", "positive{}")
)
PREDICTED = ("proba", "yscore", "score", "predprob", "predproba", "ypred", "prediction", "pred", "predicted", "p1")
LOGITS = ("logits", "logprobs", "logprob")
PROBABILITIES = (*PROB, "proba", "yprob", "yproba")
MODEL_OUTPUT = (*LOGITS, "predictions", *PROBABILITIES)  # a column that holds a number for every class
# Names that are never taken for the name of a class.
NOT_CLASSES = {
    *TRUE_LABEL,
    *DOCUMENT,
    *ID,
    *WEIGHTS,
    *(name for name in PREDICTED if name != "p1"),
    "predictedlabel",
    "confidence",
    "index",
    "fold",
} - {"true", "y"}

ALL = {*SCORES, *COUNT, *TARGET_PROB, *TEXT, *DOCUMENT, *ID, *BYTES, *PROSE, *TRUE_LABEL, *POSITIVE}


def normalise(name: str) -> str:
    """Return a name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def find_columns(columns: Iterable[str], usual: Collection[str], given: str | None = None) -> list[str]:
    """Return the columns that have one of the `usual` names, likeliest first.

    If the user has `given` a name, return that column alone, and refuse a name that no column has.
    """
    columns = list(columns)
    if given is None:
        preference = list(usual)
        matches = [name for name in columns if normalise(name) in usual]
        return sorted(matches, key=lambda name: preference.index(normalise(name)))
    if given in columns:
        return [given]
    for name in columns:
        if normalise(name) == normalise(given):
            return [name]
    raise CalibrantError(f"there is no column {quote(given)}; the columns are {listing(columns)}")


def find_column(columns: Iterable[str], usual: Collection[str], given: str | None = None) -> str | None:
    """Return the column that the user has `given`, or else the likeliest with a `usual` name, or None.

    A `given` name that no column has is refused.
    """
    return next(iter(find_columns(columns, usual, given)), None)


def unclear_weights_error(column: str) -> CalibrantError:
    """Return the error for a column that may count draws, and may as well weight or describe the rows."""
    return CalibrantError(
        f"its column {quote(column)} may or may not say how often each row was drawn. If it does, pass --weight-column "
        f"{shlex.quote(column)}. If it holds sampling weights or another corpus's counts, which are no more data, pass "
        "--weight-column none"
    )


def listing(columns: Iterable[str]) -> str:
    """Return the first twelve names, quoted for a message."""
    return ", ".join(quote(name, 30) for name in list(columns)[:12])
