"""A reference that is kept as a sketch, on models whose logits are a table."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import stats
from scipy.special import log_softmax
from worlds import FIXTURES, assert_same, columns, covers, lookup, only

import calibrant as cb
from calibrant._core.results import to_json_value
from calibrant._logits.sketches import compute_inclusion_probabilities
from calibrant._report.formatting import format_significant

RNG, ROWS, SIZE = np.random.default_rng(1), 60, 6000
# Like a language model's: some rows are nearly certain, and the tail goes on to 1e-12.
TRUE = log_softmax(RNG.normal(size=(ROWS, SIZE)) * RNG.uniform(2, 5, (ROWS, 1)), axis=1)
NOISY = TRUE + RNG.normal(size=TRUE.shape) * RNG.uniform(0.05, 0.4, (ROWS, 1))
TEXTS = ["".join(map(chr, RNG.integers(1, 9, 30) + RNG.integers(32, 85))) for _ in range(40)]


def judged(model, true=TRUE, texts=TEXTS, **options):
    found = cb.evaluate(cb.score(lookup(model), texts, reference=lookup(true), **options), losses="log")
    return only(found).reference, " ".join(found.warnings)


@given(
    seed=st.integers(0, 1000),
    size=st.sampled_from([8, 50, 272]),
    width=st.sampled_from([273, 3000]),
    scale=st.sampled_from([0.0, 3.0, 60.0]),
    possible=st.sampled_from([3, 100, 3000]),
)
def test_a_sketch_has_its_size_and_all_that_is_certain(seed, size, width, scale, possible):
    logits = (scale * np.random.default_rng(seed).normal(size=(1, width))).astype(np.float32)
    logits[:, possible:] = -np.inf
    kept = columns(cb.score(lookup(logits), ["\1"], keep_distribution=True, sketch=size, rng=seed)).distribution
    true, ids = log_softmax(logits.astype(float), axis=1), kept.ids[kept.ids >= 0]
    found = compute_inclusion_probabilities(true, kept.rates)[0]
    assert abs(len(ids) - found.sum()) < 1.001 and found.sum() < size + 0.01 and (found[ids] > 0).all()
    assert set(np.flatnonzero(found == 1)) <= set(ids) and (np.exp(true[0][found < 1]) < 1.31 / size).all()
    assert kept.values[kept.ids >= 0] == pytest.approx(true[0, ids], rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("sketch", [None, "all"])
def test_a_model_against_itself_is_exactly_zero(sketch, tmp_path):
    cb.score(lookup(TRUE), TEXTS, keep_distribution=True, sketch=sketch).save(tmp_path / "kept")
    found = only(cb.evaluate(cb.score(lookup(TRUE), TEXTS, reference=cb.load(tmp_path / "kept")))).reference
    assert found.kl == found.total_variation == cb.Estimate(0, 0, 0) and found.top1_agreement.mean == 1
    assert found.calibration.verdict == "calibrated" and (found.method == "exact") == (sketch == "all")


def test_a_leak_of_one_percent_is_in_the_mean_and_said_to_be_missing_from_the_quantiles():
    true = TRUE.copy()
    true[:, 7] = np.log(1e-12)
    leaky = log_softmax(true, axis=1) + np.log(0.99)
    leaky[:, 7] = np.log(0.01)
    found, said = judged(leaky, true)
    assert round(found.kl.mean, 5) == round(judged(leaky, true, sketch="all")[0].kl.mean, 5) == 0.01005
    assert np.isnan(found.kl_quantiles["0.5"]) and "No quantiles of KL" in said


def test_a_token_that_is_ruled_out():
    for rank, infinite in ((-1, True), (0, False)):
        model = TRUE.copy()
        model[ord(TEXTS[3][5]) % ROWS, token := np.argsort(TRUE[ord(TEXTS[3][5]) % ROWS])[rank]] = -np.inf
        found, said = judged(model)
        assert found.kl.high == np.inf and np.isnan(found.kl.mean) != infinite and "can miss a token" in found.method
        assert ("gives probability 0 to" if infinite else "may still make the KL infinite") in said
        first = judged(model, sketch="all")[0].divergences[0]
        assert (first.kl, first.ruled_out) == (np.inf, chr(token))
        assert ord(first.context[-1]) % ROWS == ord(TEXTS[3][5]) % ROWS
        assert (first.context.lstrip("\0") + first.outcome) in TEXTS[int(first.document)]


def test_batches_and_shards_change_nothing():
    wanted, kept = judged(NOISY)[0], cb.score(lookup(TRUE, batch_size=3), TEXTS, keep_distribution=True)
    parts = [
        cb.score(lookup(NOISY, batch_size=1), TEXTS[at : at + 8], documents=range(at, at + 8), reference=lookup(TRUE))
        for at in range(0, 40, 8)
    ]
    for scores in (parts, cb.score(lookup(NOISY), TEXTS, reference=kept)):
        assert_same(*(to_json_value(own) for own in (only(cb.evaluate(scores)).reference, wanted)), 1e-9)
    assert judged(NOISY, rng=1)[0].kl != wanted.kl


@pytest.mark.slow
def test_over_200_seeds_it_is_unbiased():
    exact, texts = judged(NOISY, texts=TEXTS[:12], sketch="all")[0], TEXTS[:12]
    scores = [cb.score(lookup(NOISY), texts, reference=lookup(TRUE), rng=seed) for seed in range(200)]
    for name in ("kl", "total_variation"):
        means = [getattr(columns(own).divergences, name).mean() for own in scores]
        print(name, getattr(exact, name).mean, np.mean(means), stats.sem(means))
        assert abs(np.mean(means) - getattr(exact, name).mean) < 3 * stats.sem(means) < 2e-3 * np.mean(means)
    masses = np.array([own.totals.reference.masses.values[0].sum(axis=0) / len(own) for own in scores])
    masses, wanted = masses[:, masses.any(axis=0)][:, :13], [own.observed for own in exact.calibration.buckets[:13]]
    assert (np.abs(masses.mean(axis=0) - wanted) < 4 * stats.sem(masses) + 1e-6 * np.array(wanted)).all()


def test_the_audit_of_a_model_against_itself_seldom_flags_its_sketch():
    for sketch in (16, 272):
        scores = (
            cb.score(lookup(TRUE), TEXTS[:20], reference=lookup(TRUE), sketch=sketch, rng=seed) for seed in range(40)
        )
        audits = [only(cb.evaluate(own, losses="log", tolerance=1e-3)).reference.calibration for own in scores]
        assert sum(audit.verdict == "miscalibrated" for audit in audits) <= 4


def test_its_intervals_are_hardly_wider_and_it_says_when_they_are():
    (exact, _), (sketched, said) = judged(NOISY, sketch="all"), judged(NOISY)
    assert sketched.kl.high - sketched.kl.low < 1.15 * (exact.kl.high - exact.kl.low) and "noise" not in said
    assert sketched.kl_quantiles == pytest.approx(dict(exact.kl_quantiles), rel=0.1)  # of only 60 values
    near = TRUE + (NOISY - TRUE) / 300
    (exact, _), (sketched, said) = judged(near, sketch="all"), judged(near)
    assert "--sketch 1088" in said and sketched.kl.low >= 0 and covers(sketched.kl, exact.kl.mean)
    assert sketched.divergences[0].kl == pytest.approx(exact.divergences[0].kl, rel=0.3)
    negative = next(own for seed in range(20) if not (own := judged(near, rng=seed)[0].kl).mean)
    assert format_significant(negative).startswith("under") and negative.high > exact.kl.mean


def test_a_tail_three_times_too_thin_is_flagged():
    audit = judged(np.where(np.log(1e-7) > TRUE, TRUE - np.log(3), TRUE))[0].calibration
    tail = [bucket for bucket in audit.buckets if -11 <= bucket.log10_high <= -7]
    assert audit.verdict == "miscalibrated" and len(tail) == 5
    assert all(covers(bucket.ratio, 3) for bucket in tail)
    # The last holds a handful of entries, so whether it is flagged turns on rounding.
    assert all(bucket.status == "outside" and bucket.ratio.high < 4.5 for bucket in tail[:-1])
    assert all(bucket.status == "inside" for bucket in audit.buckets if bucket.log10_low >= -6)


@pytest.mark.parametrize("sketch", [None, "all"])
def test_padding_on_either_side(sketch):
    wide_q, wide_p = (np.pad(side, ((0, 0), (0, 64)), constant_values=pad) for side, pad in ((NOISY, -7), (TRUE, -12)))
    masked = np.pad(TRUE, ((0, 0), (0, 64)), constant_values=-np.inf)
    for sides, same in (((wide_q, TRUE), (wide_q, masked)), ((NOISY, wide_p), (NOISY, TRUE))):
        (found, said), (wanted, _) = judged(*sides, sketch=sketch), judged(*same, sketch="all")
        assert found.kl.mean == pytest.approx(wanted.kl.mean, rel=1e-5 if sketch else 0.02)
        assert "over 1.0%" in said or sides[0] is NOISY
    with pytest.raises(cb.CalibrantError, match="too likely to be padding"):
        judged(NOISY, wide_q, sketch=sketch)


def test_what_does_not_fit_is_refused():
    model, kept = lookup(NOISY), cb.score(lookup(TRUE), TEXTS, keep_distribution=True)
    for options, message in (
        ({"reference": cb.score(lookup(TRUE), TEXTS)}, "keep_distribution=True"),
        ({"reference": cb.Table(["a"], [1])}, "another LanguageModel"),
        ({"reference": "kept.parquet"}, "another LanguageModel"),
        ({"reference": lookup(TRUE, window=8)}, r"differ in --window \(2048 and 8\)"),
        ({"reference": lookup(TRUE, start_token=5)}, "differ in --start-token"),
        ({"reference": lookup(TRUE, protocol="joined")}, "differ in --protocol"),
        ({"reference": kept, "keep_distribution": True}, "only one"),
        ({"keep_distribution": True, "sketch": 2.5}, "sketch is 2.5"),
        ({"reference": kept, "sketch": "all"}, "kept as a sketch of 272"),
        ({"sketch": 100}, "a sketch is of a reference"),
    ):
        with pytest.raises(cb.CalibrantError, match=message):
            cb.score(model, TEXTS, **options)
    with pytest.raises(cb.CalibrantError, match="either the data or the tokenizer differs"):
        cb.score(model, TEXTS[::-1], reference=kept)
    with pytest.raises(cb.CalibrantError, match="entries of the distribution"):
        cb.Scores.concat([kept, cb.score(model, TEXTS, keep_distribution=True)])
    with pytest.raises(cb.CalibrantError, match="different references"):
        cb.evaluate({"a": cb.score(model, TEXTS, reference=kept), "b": cb.score(model, TEXTS, reference=model)})


def test_the_saved_forms_open():
    """A kept reference still gives what it gave when it was saved, and saved standings are whole."""
    texts, true = ["abc", "cab", "b"], -0.3 * np.abs(np.arange(120) - np.array([[97], [98], [99]]))
    again = cb.score(lookup(0.8 * true), texts, reference=cb.load(FIXTURES / "saved/1-kept.parquet"))
    found = cb.evaluate({"saved": cb.load(FIXTURES / "saved/1-against.parquet"), "again": again}).to_dict()["models"]
    assert_same(
        found["saved"]["reference"], found["again"]["reference"] | {"loss_change": None, "loss_verdict": None}, 1e-4
    )
    assert found["saved"]["reference"]["kl"]["mean"] > 0.01 and len(found["saved"]["reference"]["divergences"]) == 5
