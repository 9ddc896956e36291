"""Repairs of a long-tailed classifier: python benchmarks/long_tail.py wikitext2-test.jsonl

The task is the next word among the 1,000 commonest, from the two words before it. Half of the articles train a
classifier, a quarter fit each repair, and the rest judge it. The rare classes are the rarer half in training.
"""

import json
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import MultinomialNB

import calibrant as cb
from calibrant.sklearn import CalibratedClassifier

CLASSES = 1000
warnings.simplefilter("ignore")
texts = [json.loads(line)["text"].lower().split() for line in Path(sys.argv[1]).read_text().splitlines()]
parts = [texts[0::4] + texts[1::4], texts[2::4], texts[3::4]]
# Every class is in the first two parts, as `CalibratedClassifierCV` needs that.
known = {word for text in parts[1] for word in text}
common = [word for word, _ in Counter(word for text in parts[0] for word in text).most_common() if word in known]
number = {word: at for at, word in enumerate(common[:CLASSES])}


def rows_of(part):
    ids = [np.array([CLASSES] * 2 + [number.get(word, CLASSES) for word in text]) for text in part]
    rows = np.concatenate(
        [
            np.column_stack((own[:-2], own[1:-1] + CLASSES + 1, own[2:], np.full(len(own) - 2, at)))
            for at, own in enumerate(ids)
        ]
    )
    rows = rows[rows[:, 2] < CLASSES]
    features = sparse.csr_array(
        (np.ones(2 * len(rows)), rows[:, :2].ravel().astype(np.int32), np.arange(0, 2 * len(rows) + 1, 2, np.int32)),
        (len(rows), 2 * CLASSES + 2),
    )
    return features, rows[:, 2], rows[:, 3]


(X, y, _), (X_fit, y_fit, articles), (X_test, y_test, documents) = map(rows_of, parts)
whole = [(np.arange(len(y_fit)),) * 2]  # a frozen classifier needs no folds
rare = y_test >= CLASSES // 2
print(
    f"{len(y):,} rows to train, {len(y_fit):,} to repair, {len(y_test):,} to judge, of which {rare.mean():.1%} are rare"
)
print("classifier | repair | log loss | minus ours | on rare classes | their count over its due | seconds to fit")
for title, base in {
    "Naive Bayes": MultinomialNB(alpha=0.05),
    "Logistic regression": LogisticRegression(max_iter=60),
}.items():
    frozen, scores, cells = FrozenEstimator(base.fit(X, y)), {}, {}
    repairs = {
        "Ours, with class biases": CalibratedClassifier(frozen),
        "Ours, without": CalibratedClassifier(frozen, class_bias=False),
        **{
            f"`CalibratedClassifierCV`, {way}": CalibratedClassifierCV(frozen, method=way, cv=whole)
            for way in ("temperature", "sigmoid", "isotonic")
        },
        "None": frozen,
    }
    for name, repair in repairs.items():
        start = time.perf_counter()
        repair.fit(X_fit, y_fit, **({"groups": articles} if name.startswith("Ours") else {}))
        seconds, rows = time.perf_counter() - start, repair.predict_proba(X_test)
        scores[name] = cb.from_probabilities(rows, y_test, documents=documents)
        cells[name] = [
            f"{-scores[name].logprob[rare].mean():.3f}",
            f"{rare.sum() / rows[:, CLASSES // 2 :].sum():.2f}",
            f"{seconds:.0f}",
        ]
        gap = (
            cb.evaluate({"own": scores[name], "ours": next(iter(scores.values()))}, losses="log")
            .comparisons[0]
            .difference
        )
        behind = f"{gap.mean:.4f} ± {gap.high - gap.mean:.4f}" if 0 < abs(gap.mean) < np.inf else ""
        print(
            f"| {title} | {name} | {-scores[name].logprob.mean():.4f} | {behind} | {' | '.join(cells[name])} |",
            flush=True,
        )
