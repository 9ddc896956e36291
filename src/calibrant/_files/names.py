"""The usual names of columns, and how to look a column up by them.

The names are written without case, spaces or punctuation. Where a table has several of one tuple, the earlier counts.
"""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import product

from calibrant._base.errors import CalibrantError, quote


def _combine(*parts: Iterable[str]) -> tuple[str, ...]:
    """Return every name that is one word from each of the parts."""
    return tuple(map("".join, product(*parts)))


# Scores and weights
PROB = ("prob", "probs", "probability", "probabilities", "p", "q")
_SURPRISALS = ("nll", "surprisal", "surprise", "loss", "logloss", "neglogprob", "negativeloglikelihood")
SCORES = (
    *_combine(("", "token"), ("log", "ln", "log2", "log10"), (*PROB, "likelihood", "lik")),
    "ll",
    *_combine(_SURPRISALS, ("", "nats", "bits")),
    *PROB,
)
DRAWS = ("count", "counts")
COUNT = (*DRAWS, "freq", "frequency", "occurrences", "weight", "weights", "sampleweight", "n")
TARGET_PROB = ("targetprob", "trueprob")  # an outcome's probability under a known target distribution
BYTES = ("nbytes", "numbytes", "bytecount", "bytes")
MASK = _combine(("loss", "response", "completion", "assistant", "action", "label", "attention"), ("mask", "masks"))

# Outcomes
TOKEN = ("token", "tokens", "word")
OUTCOME = ("outcome", *TOKEN, "string")
TEXT = (*OUTCOME, "text", "item", "label", "class", "name", "sentence", "tokenid")
PROSE = ("text", "content", "sentence", "body", "passage", "paragraph", "review", "code", "prompt", "question")

# Rows, and groups of rows
DOCUMENT = ("document", "documents", "documentid", "doc", "docid", "article", "articleid")
ALWAYS_GROUP = ("sentenceid", "group", "groupid")
_UNITS = ("prompt", "sentence", "story", "conversation", "episode", "session", "user", "patient", "participant")
_MORE_UNITS = ("sequence", "seq", "sent", "text", "passage", "utterance", "question", "query", "subject", "dialogue")
GROUP = (*ALWAYS_GROUP, *_UNITS, *_combine((*_UNITS, *_MORE_UNITS), ("id", "idx", "index", "num", "number")))
EXAMPLE = ("exampleid", "sampleid")
ID = ("row", "rowindex", "id", "ids", "rowid", "uid", "uuid", *EXAMPLE)
# The ids of these things name an outcome, a place, a category or a run, and not a group of correlated rows.
NOT_UNITS = (
    *("token", "word", "label", "class", "target", "pred", "predicted", "answer", "choice", "position", "type"),
    *("category", "lang", "language", "domain", "source", "task", "topic", "dataset", "fold", "split", "model"),
)

# A classifier's predictions
SURELY_TRUE = ("ytrue", "truelabel", "trueclass", "groundtruth", "goldlabel", "gold", "truth", "true", "actual", "obs")
TRUE_LABEL = (*SURELY_TRUE, "target", "targets", "ytest", "y", "label", "labels", "labelid", "labelids", "class")
PREDICTED = ("ypred", "yhat", *_combine(("pred", "predicted", "prediction"), ("label", "class", "")))
POSITIVE = tuple(  # a binary classifier's probability of class 1
    pattern.format(word)
    for word in ("prob", "proba", "probability")
    for pattern in ("y{}", "ypred{}", "{}1", "{}pos", "{}positive", "pos{}", "positive{}")
)
NEGATIVE = _combine(("p", "prob", "proba", "probability"), ("0", "neg", "negative"))  # that of class 0
# One number in each row, which may be the probability of class 1 or of the predicted class
CONFIDENCE = ("proba", "yscore", "score", "confidence", *_combine(("pred", "prediction"), ("prob", "proba", "score")))
LOGITS = ("logits", "logit")
MODEL_OUTPUT = (*LOGITS, "logprobs", "logprob", *PROB, "proba", "yprob", "yproba", "predprobs", "predictions")
ITEM = _combine(("item", "candidate", "movie", "product", "track", "song", "book", "doc", "passage"), ("", "id"))
LISTED_ITEMS = ("items", "itemids", "indices", "topkids", "topkindices", "topids")  # beside only their probabilities
CHOICES = ("choices", "options", "candidates", "labels", "classes", *LISTED_ITEMS)
BOOKKEEPING = (*DOCUMENT, *GROUP, *ID, *COUNT, *MASK, "index", "fold", "split", "resample", "epoch", "seed", "correct")

CHANGING_THE_ROWS = (*DOCUMENT, *ALWAYS_GROUP, *DRAWS, *TARGET_PROB, *MASK)  # if such a column is there at all
ALL = {*SCORES, *COUNT, *TARGET_PROB, *TEXT, *DOCUMENT, *ALWAYS_GROUP, *ID, *BYTES, *PROSE, *TRUE_LABEL, *POSITIVE}

# What a name says that its column holds, and the base of its logarithms. The first pattern that it has counts.
_KINDS = {
    "nll": "nll|surpris|loss|neg(ative)?log|^bits$",
    "logprob": r"(log\d*|ln)(p|q|lik)|^ll$",
    "prob": "prob|^[pq]$",
    "count": f"^({'|'.join(COUNT)})$",
}
_BASES = {"10": "base10|log10", "2": "bits|base2|log2", "e": "nats|^(token)?ln"}


@lru_cache(1 << 15)
def normalise(name: str) -> str:
    """Return a name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def infer_kind(name: str) -> str | None:
    """Return what a column's name says that it holds, as `--values` would, or None."""
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, normalise(name))), None)


def infer_base(name: str) -> str | None:
    """Return the base of logarithms that a column's name gives, as `--log-base` would, or None."""
    return next((base for base, pattern in _BASES.items() if re.search(pattern, normalise(name))), None)


def find_columns(columns: Iterable[str], usual: Collection[str], given: str | None = None) -> list[str]:
    """Return the columns that have one of the `usual` names, in the order of those names.

    If the user has `given` a name, return that column alone, and refuse a name that fits no column or several.
    """
    columns = list(columns)
    if given is None:
        rank = {name: index for index, name in enumerate(usual)}
        return sorted((name for name in columns if normalise(name) in rank), key=lambda n: (rank[normalise(n)], n))
    matches = [given] if given in columns else [name for name in columns if normalise(name) == normalise(given)]
    if len(matches) != 1:
        raise CalibrantError(f"there is no column {quote(given)}; the columns are {listing(columns)}")
    return matches


def find_column(columns: Iterable[str], usual: Collection[str], given: str | None = None) -> str | None:
    """Return the first of what `find_columns` does, or None."""
    return next(iter(find_columns(columns, usual, given)), None)


def listing(columns: Iterable[str]) -> str:
    """Return the first twelve names, quoted for a message."""
    return ", ".join(quote(name, 30) for name in list(columns)[:12])
