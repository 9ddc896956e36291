"""The intervals of KL, and a table as the reference."""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from worlds import covers, only, table, zipf

import calibrant as cb
from calibrant._stats.intervals import Level
from calibrant._stats.totals import document_ratio, document_skew


@pytest.mark.parametrize(("sigma", "least"), [(0.3, 0.94), (1.0, 0.95), (1.5, 0.94)])
def test_skewed_documents_are_covered_better_than_by_a_t_interval(rng, sigma, least):
    level, covered, truth = Level(0.05), [], np.exp(sigma**2 / 2)
    for _ in range(4000):
        sizes = np.full(40, 64.0)
        totals = sizes * rng.lognormal(0, sigma, 40)
        mean = document_ratio(totals, sizes)
        ours = level.interval(mean.allow_jumps(document_skew(totals, sizes).jumps(), sizes.sum()), (0, np.inf))
        covered.append((covers(ours, truth), covers(level.interval(mean), truth), truth > ours.high))
        assert 0 <= ours.low < ours.mean < ours.high
    ours, plain, too_low = np.mean(covered, axis=0)
    print(f"sigma {sigma}: {ours:.1%} covered, {plain:.1%} by a t interval; the truth is above it in {too_low:.1%}")
    assert max(least, plain - 0.005) < ours < 0.975


def test_equally_near_models_seldom_have_a_winner_and_shares_are_covered(rng):
    """Each document has its own, skewed, amount of noise, and its positions come in identical pairs."""
    winners, found = [], []
    for _ in range(300):
        true, size = 2 * rng.normal(size=(40, 4, 10)), 0.4 * rng.lognormal(0, 0.4, (40, 1, 1))
        models = {name: np.repeat(true + size * rng.normal(size=true.shape), 2, axis=1) for name in "ab"}
        options = {"reference": np.repeat(true, 2, axis=1), "documents": range(40), "spectrum": False}
        scores = {name: cb.from_logits(own, np.zeros((40, 8), int), **options) for name, own in models.items()}
        result = cb.evaluate(scores, losses="log")
        winners.append(result.comparisons[0].winner)
        found += [model.reference for model in result.models.values()]
    assert np.mean([winner is not None for winner in winners]) < 0.06
    for name in ("kl", "total_variation", "top1_agreement"):
        truth = np.mean([getattr(own, name).mean for own in found])
        assert 0.92 < np.mean([covers(getattr(own, name), truth) for own in found]) < 0.985


def test_a_table_is_an_exact_reference(tmp_path):
    true, data = table(zipf(1000)), [0, 1, 1, 5]
    scores = {
        name: cb.score(table(zipf(1000, k)), data, reference=true) for name, k in (("a", 1.3), ("b", 1.05), ("c", 1))
    }
    scores["a"].save(tmp_path / "a")
    result = cb.evaluate(scores | {"a": [cb.load(tmp_path / "a")]})
    a, b, c = (model.reference for model in result.models.values())
    assert a.kl.low == a.kl.high == pytest.approx(stats.entropy(zipf(1000), zipf(1000, 1.3)))
    assert a.total_variation.mean == pytest.approx(np.abs(zipf(1000) - zipf(1000, 1.3)).sum() / 2)
    assert (c.kl.mean, a.top1_agreement.mean, a.calibration.verdict, c.calibration.verdict) == (
        0,
        1,
        "miscalibrated",
        "calibrated",
    )
    known = only(cb.evaluate(cb.score(table(zipf(1000, 1.3)), range(1000), probs=zipf(1000)))).calibration
    assert [bucket.observed for bucket in a.calibration.buckets] == pytest.approx(
        [own.observed for own in known.buckets]
    )
    assert [pair.winner for pair in result.comparisons if pair.loss == "kl"] == ["b", "c", "c"] and b.kl.mean > 0
    with pytest.raises(cb.CalibrantError, match="different references"):
        cb.evaluate({"a": scores["a"], "b": cb.score(true, data, reference=table(zipf(1000, 2)))})
    with pytest.raises(cb.CalibrantError, match="must list its own"):
        cb.score(true, data, reference=cb.NGram.fit(["a"]))


def test_tables_and_ngrams_on_the_command_line(cli):
    Path("p.csv").write_text("word,count\n1,6\n22,3\n3,1\n"), Path("d.txt").write_text("1\n22\n")
    cb.Table([1, 22], [1, 2]).save("short"), (grams := cb.NGram.fit(["1", "22", "3"])).save("grams")
    found = cli("evaluate", "grams", "short", "--data", "d.txt", "--reference", "p.csv", "--json")
    first, second = (model["reference"] for model in found.json["models"].values())
    shares = np.array([0.6, 0.3, 0.1])
    assert first["kl"]["mean"] == pytest.approx(shares @ (np.log(shares) - grams.log_prob(["1", "22", "3"])))
    assert (first["top1_agreement"]["mean"], second["top1_agreement"]["mean"], second["kl"]["mean"]) == (None, 0, "inf")
    assert "probability 0 to '3'" in found.err
    for more in (("--reference", "p.csv"), ()):
        kept = cli("evaluate", "grams", "--data", "d.txt", "--checkpoint", "kept", "--json", *more).json
        assert bool(kept["models"]["grams"]["reference"]) == bool(more)
    cli("score", "grams", "--data", "d.txt", "--reference", "p.csv", "-o", "s.parquet")
    assert "passed" in cli("evaluate", "s.parquet", "--max-kl", 5, "--report", "r.html").err
