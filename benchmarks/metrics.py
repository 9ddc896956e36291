"""The metrics of ranks: their time beside `from_logits` and scikit-learn or, with `rates`, their error rates."""

import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import softmax
from sklearn import metrics as sk
from timing import ratios, turns

import calibrant as cb

METRICS = ["accuracy", "top:5", "mrr", "ndcg:10", "brier", "ece", "exact"]
rng = np.random.default_rng(0)


def classify(rows, classes, sharpness):
    logits = sharpness * rng.normal(size=(rows, classes))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def time_metrics():
    logits, targets = rng.standard_normal((2048, 50_257), np.float32) * 2.5, rng.integers(50_257, size=2048)
    plain = partial(cb.from_logits, logits, targets, documents=np.arange(2048) // 50)
    times = turns(25, plain=plain, metrics=partial(plain, metrics=METRICS))
    print(
        f"2,048 x 50,257: {min(times['plain']) * 1e3:.0f} ms, with all the metrics {ratios(times, 'metrics', 'plain')}"
    )

    logits, targets = classify(50_000, 1000, 3)
    q, labels = softmax(logits, axis=1).astype(np.float32), np.arange(1000)

    def with_scikit_learn():
        true = np.eye(1000, dtype=np.int8)[targets]
        sk.accuracy_score(targets, q.argmax(axis=1)), sk.top_k_accuracy_score(targets, q, k=5, labels=labels)
        sk.log_loss(targets, q, labels=labels), sk.brier_score_loss(targets, q, labels=labels)
        sk.ndcg_score(true, q, k=10, ignore_ties=True)

    times = turns(
        3, ours=lambda: cb.evaluate(cb.from_probabilities(q, targets, metrics=METRICS)), peer=with_scikit_learn
    )
    print(f"50,000 x 1,000: {statistics.median(times['ours']):.2f} s, and scikit-learn {ratios(times, 'peer', 'ours')}")


def simulate_coverage(runs=1000):
    names = ["accuracy", "top:3", "mrr", "ndcg:5", "brier"]
    print(f"accuracy | rows | weights' log sd | least coverage of {', '.join(names)} | of their differences | flagged")
    for sharpness in (2, 130):
        logits, targets = classify(2_000_000, 6, sharpness)
        models = {"true": logits, "rival": logits + rng.normal(size=logits.shape)}

        def evaluate(rows, weights=None, models=models, targets=targets):
            options = {"metrics": names, "sample_weight": weights, "by_class": True}
            scores = {name: cb.from_logits(x[rows], targets[rows], **options) for name, x in models.items()}
            result = cb.evaluate(scores, losses="log", by="class")
            return result.models["true"], [
                *result.models["true"].metrics.values(),
                *(pair.difference for pair in result.comparisons[1:]),
            ]

        _, truth = evaluate(slice(None))
        for rows, spread in ((200, 0), (2000, 0), (200, 1), (2000, 1), (2000, 2)):
            covered, flagged = [], []
            for run in range(runs):
                model, found = evaluate(
                    slice(run * rows, (run + 1) * rows), rng.lognormal(0, spread, rows) if spread else None
                )
                covered.append([each.low <= true.mean <= each.high for each, true in zip(found, truth, strict=True)])
                flagged.append([audit.verdict == "miscalibrated" for audit in (model.calibration, model.classes)])
            single, paired = np.mean(covered, axis=0).reshape(2, -1).min(axis=1)
            by_bucket, by_class = np.mean(flagged, axis=0)
            rates = " | ".join(f"{rate:.1%}" for rate in (single, paired, by_bucket, by_class))
            print(f"| {truth[0].mean:.0%} | {rows:,} | {spread} | {rates} |", flush=True)


def simulate_copies(runs=100):
    """The copy is in float32, and is rounded to three decimals before it is scaled."""
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "a.npz"), Path(folder, "b.npz")
        for rows, classes in ((300, 5), (3000, 50)):
            winners = 0
            for _ in range(runs):
                logits, targets = classify(rows, classes, 2)
                for file, copy in zip(
                    files, (logits, (10 ** rng.uniform(-4, 3) * logits.round(3)).astype("f4")), strict=True
                ):
                    np.savez(file, logits=copy, targets=targets)
                winners += any(pair.winner for pair in cb.run(files, recalibrate=True).comparisons)
            print(f"{rows:,} x {classes}: a copy at another scale has a winner, by anything, in {winners} of {runs}")


if sys.argv[1:] == ["rates"]:
    simulate_copies()
    simulate_coverage()
else:
    time_metrics()
