import csv
import itertools
import warnings
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import stats
from worlds import only, sentences

import calibrant as cb
from calibrant._models.ngram import counting, model as model_module

corpora = st.lists(st.tuples(st.text("abc", max_size=5), st.floats(0.01, 50)), min_size=1, max_size=12)


def strings(alphabet, longest):
    return ["".join(letters) for length in range(longest + 1) for letters in itertools.product(alphabet, repeat=length)]


def witten_bell(rows, order, smoothing, text):
    """The same model from dictionaries, for strings of seen characters."""
    counts, alphabet = {}, {char for word, _ in rows for char in word}
    scale = min(np.mean([weight for _, weight in rows]), 1)

    def events(word):
        padded = "^" * (order - 1) + word + "$"
        return [(padded[at - order + 1 : at], padded[at]) for at in range(order - 1, len(padded))]

    for word, weight in rows:
        for context, char in events(word):
            for cut in range(order):
                counts.setdefault(context[cut:], Counter())[char] += weight / scale
    total = 1.0
    for context, char in events(text):
        q = 1 / (len(alphabet) + 2)
        for cut in reversed(range(order)):
            if seen := counts.get(context[cut:]):
                q = (seen[char] + smoothing * len(seen) * q) / (seen.total() + smoothing * len(seen))
        total *= q
    return total


@given(corpora, st.integers(1, 6), st.sampled_from([0, 0.3, 1]))
def test_probabilities_match_a_plain_implementation(rows, order, smoothing):
    model = cb.NGram.fit(*zip(*rows, strict=True), order=order, smoothing=smoothing)
    texts = strings(sorted({char for word, _ in rows for char in word}), 3)
    assert np.exp(model.log_prob(texts)) == pytest.approx(
        [witten_bell(rows, order, smoothing, text) for text in texts], rel=1e-9, abs=0
    )
    assert model.spectrum().mass.sum() == pytest.approx(1, abs=1e-9)


@given(
    corpora,
    st.sampled_from(["loglog", "shifted-loglog", "linear", "root", "log-power:0.5", "box-cox:0.3"]),
    st.sampled_from([0, 1]),
)
def test_the_objective_never_rises(rows, loss, smoothing):
    words, weights = zip(*rows, strict=True)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            model = cb.NGram.fit(words, weights, order=2, loss=loss, smoothing=smoothing)
    except cb.CalibrantError as error:
        assert loss == "loglog" and "collapsed" in str(error)
        return
    objective = model.fit_report.objective
    assert (np.diff(objective) <= 0).all()
    assert objective[-1] == pytest.approx(np.average(cb.loss(loss)(model.log_prob(words)), weights=weights), abs=1e-9)


def test_the_general_fit_finds_the_known_optimum():
    p = np.array([0.5, 0.3, 0.2])
    model, report = cb.fit(cb.Table, range(3), p, loss="box-cox:0.25")
    assert report.converged
    assert np.exp(model.log_prob(range(3))) == pytest.approx(p ** (4 / 3) / (p ** (4 / 3)).sum(), abs=1e-4)


@pytest.mark.parametrize(
    ("unit", "order", "temperature"), [("char", 1, 1), ("char", 3, 1), ("char", 3, 1.8), ("word", 2, 1)]
)
def test_samples_follow_the_probabilities(unit, order, temperature):
    model = cb.NGram.fit(["a", "a b", "b a", "", "b"], order=order, unit=unit).tempered(temperature)
    drawn = Counter(model.sample(100_000, rng=0))
    common = [text for text, count in drawn.items() if count > 100]
    expected = 100_000 * np.exp(model.log_prob(common))
    observed = [drawn[text] for text in common]
    assert stats.chisquare([*observed, 100_000 - sum(observed)], [*expected, 100_000 - expected.sum()]).pvalue > 1e-3


def test_unseen_symbols_share_exactly_what_is_left():
    model = cb.NGram.fit(["a"], order=1)
    every = [chr(point) for point in range(0x110000)]
    end = np.exp(model.log_prob([""]))[0]
    assert np.exp(model.log_prob(every)).sum() / end + end == pytest.approx(1, abs=1e-9)
    words = cb.NGram.fit(["the cat", "the dog"], unit="word")
    assert np.isfinite(words.log_prob(["the zebra 🦆", "", "null"])).all()
    spelled = cb.NGram.fit(["ab"], order=1, unit="word")
    single = Counter(text for text in spelled.sample(200_000, rng=1) if text in ("a", "ba"))
    assert [single["a"], single["ba"]] == pytest.approx(200_000 * np.exp(spelled.log_prob(["a", "ba"])), rel=0.15)


@pytest.mark.parametrize(
    ("words", "order"),
    [
        (["ab", "abc", "b", "ca", "a"], 6),
        (["a", "ab", "b", "bb", "aab", ""], 1),
        (["a", "ab", "b", "bb", "aab", "ba"], 2),
    ],
)
def test_the_lattice_spectrum_matches_enumeration(words, order):
    model = cb.NGram.fit(words, np.arange(len(words)) ** 1.5 + 1, order=order, smoothing=0)
    alphabet = sorted(set("".join(words)))
    logprob = model.log_prob(strings(alphabet, 16 if len(alphabet) == 2 else 4))
    spectrum = model.spectrum()
    for cut in spectrum.logprob[(spectrum.logprob > -9)][1::3]:
        above = spectrum.logprob > cut
        assert spectrum.mass[above].sum() == pytest.approx(np.exp(logprob[logprob > cut]).sum(), abs=3e-3)
        assert np.exp(spectrum.log_count[above]).sum() == pytest.approx((logprob > cut).sum(), rel=0.05)


def test_counts_beyond_float_range_do_not_overflow(rng):
    alphabet = [chr(0x4E00 + index) for index in range(3000)]
    model = cb.NGram.fit(["".join(rng.choice(alphabet, 50)) for _ in range(100)], order=1, smoothing=0)
    spectrum = model.spectrum()
    assert 1000 < spectrum.log_count.max() < np.inf
    assert spectrum.mass.sum() == pytest.approx(1)


def test_the_sampled_spectrum_agrees_with_the_lattice_within_its_error_bars(rng):
    words = Counter(" ".join(sentences(rng, 300)).split())
    model, probs = cb.NGram.fit(list(words), list(words.values()), order=2), np.array(list(words.values()))
    exact = only(cb.evaluate(cb.score(model, list(words), probs=probs), buckets=8))
    ratios = {bucket.high: bucket.ratio.mean for bucket in exact.calibration.buckets}
    audits = losses = 0
    for seed in range(60):
        found = only(cb.evaluate(cb.score(model, list(words), probs=probs, samples=6000, rng=seed), buckets=8))
        audits += all(b.ratio.low <= ratios[b.high] <= b.ratio.high for b in found.calibration.buckets if b.observed)
        estimate = found.losses["log"].calibrated
        losses += estimate.low <= exact.losses["log"].calibrated.mean <= estimate.high
        assert 0 < estimate.high - estimate.low < 0.5
    assert min(audits, losses) >= 52


def test_strings_that_hardly_ever_end_are_refused():
    with pytest.raises(cb.CalibrantError, match="loop"):
        cb.NGram.fit(["aaab"], order=1, smoothing=0).tempered(0.05).spectrum()


def test_a_bucket_that_the_samples_miss_is_reported():
    class Own:
        table = cb.Table(["common", "rare"], [1, 1e-12])
        log_prob, sample = table.log_prob, table.sample

    found = cb.evaluate(cb.score(Own(), ["common", "rare"], counts=[500, 500], samples=1000))
    missed = found.to_dict()["models"]["model"]["calibration"]["buckets"][-1]
    assert missed["ratio"]["mean"] is None and missed["ratio"]["low"] > 10
    assert only(found).losses["log"].calibrated is None
    assert any("samples miss" in warning for warning in found.warnings)


@pytest.mark.parametrize(
    ("options", "log", "loglog", "english"),
    [
        (None, 7.3992, 1.9069, 0.896),
        ({}, 11.2622, 2.2232, 0.442),
        ({"alpha": 1.4}, 12.2708, 2.1820, 0.800),
        ({"loss": "loglog"}, 11.8307, 2.1712, 0.759),
        ({"loss": "shifted-loglog"}, 11.6435, 2.1739, 0.701),
    ],
)
def test_the_reference_experiment(options, log, loglog, english, noisy_words, data):
    words, probs = noisy_words
    model = cb.Table(words, probs) if options is None else cb.NGram.fit(words, probs, smoothing=0, **options)
    losses = only(cb.evaluate(cb.score(model, words, probs=probs, spectrum=False), losses=["log", "loglog"])).losses
    clean = {row[0] for row in list(csv.reader((data / "words-english.csv").read_text().splitlines()))[1:]}
    found = losses["log"].raw.mean, losses["loglog"].raw.mean, np.exp(model.log_prob(clean)).sum()
    assert found == pytest.approx((log, loglog, english), abs=1e-3)


def test_loglog_collapses_where_shifted_loglog_does_not(noisy_words):
    words, probs = noisy_words[0], noisy_words[1].copy()
    probs[0] = 0.12
    with pytest.raises(cb.CalibrantError, match=r"collapsed onto 'the'.*shifted-loglog"):
        cb.NGram.fit(words, probs, smoothing=0, loss="loglog")
    assert not cb.NGram.fit(words, probs, smoothing=0, loss="shifted-loglog").fit_report.collapsed


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([],), {}, "no data"),
        ((["a"], [-1]), {}, "not negative"),
        ((["a"], [np.inf]), {}, "finite"),
        ((["a"],), {"order": 7}, "1 to 6"),
        (("abc",), {}, "single string"),
        (([1],), {}, "strings"),
        ((["a"],), {"loss": "squared-log"}, "not concave"),
        ((["a"],), {"loss": "quadratic"}, "every outcome"),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises(cb.CalibrantError, match=message):
        cb.NGram.fit(*arguments, **options)


@pytest.mark.filterwarnings("ignore:calibration raised")
@pytest.mark.slow
def test_the_constrained_fit_beats_the_recalibrated_plain_fit(noisy_words, rng):
    words, probs = noisy_words
    valid, test = rng.multinomial(100_000, probs, 2)
    models = {
        "plain": cb.NGram.fit(words, probs, smoothing=0),
        "constrained": cb.NGram.fit(words, probs, smoothing=0, loss="loglog", recalibrated=True, iterations=100),
    }
    found = cb.evaluate({name: cb.score(model, words, counts=test) for name, model in models.items()}, losses="loglog")
    assert found.comparisons[0].better_after_recalibration == "constrained"
    mended = (cb.calibrate(model, words, counts=valid, buckets=32, max_length=27) for model in models.values())
    scores = {name: cb.score(model, words, counts=test) for name, model in zip(models, mended, strict=True)}
    assert cb.evaluate(scores, losses="loglog").comparisons[0].raw_difference.low > 0


@pytest.mark.parametrize(("unit", "smoothing"), [("char", 1), ("word", 0)])
def test_the_constrained_fit_reports_the_loss_that_evaluate_finds(unit, smoothing, rng):
    lines = sentences(rng, 400, words=4)
    rows = lines if unit == "word" else " ".join(lines).split()
    data = cb.Table(rows, np.ones(len(rows)))
    outcomes, probs = data.outcomes, np.exp(data.log_prob(data.outcomes))
    options = {"order": 2, "unit": unit, "smoothing": smoothing, "loss": "shifted-loglog", "recalibrated": True}
    model = cb.NGram.fit(outcomes, probs, iterations=15, **options)
    before, after = model.fit_report.objective
    found = only(cb.evaluate(cb.score(model, outcomes, probs=probs))).losses["shifted-loglog"].calibrated
    assert found.mean == pytest.approx(after) and after < before
    with pytest.warns(UserWarning, match="the plain fit"):
        assert cb.NGram.fit(outcomes, probs, iterations=0, **options).fit_report.objective == (before,)


@pytest.mark.filterwarnings("ignore:the fit under")
@pytest.mark.parametrize(("unit", "order"), [("char", 1), ("char", 4), ("word", 3)])
def test_counting_in_batches_gives_the_fit_of_the_whole(rng, monkeypatch, unit, order):
    texts = [*sentences(rng, 200), "", "é" * 64, " ".join(sentences(rng, 30)), "z"]
    whole = cb.NGram.fit(texts, order=order, unit=unit, loss="shifted-loglog", iterations=0)
    for module in (counting, model_module):
        monkeypatch.setattr(module, "BATCH_CHARACTERS", 64)
    for outcomes in (texts, iter(texts)):
        found = cb.NGram.fit(outcomes, order=order, unit=unit)
        assert repr(found) == repr(whole) and found.mean_length == pytest.approx(whole.mean_length)
        assert found.log_prob([*texts, "q r"]) == pytest.approx(whole.log_prob([*texts, "q r"]), rel=1e-12)
        assert found.fit_report.objective == pytest.approx((-whole.log_prob(texts).mean(),))


def test_a_sampled_spectrum_is_saved_with_its_model(rng, tmp_path, monkeypatch):
    model = cb.NGram.fit(sentences(rng, 200), unit="word")
    model.save(tmp_path / "words")
    monkeypatch.setattr(cb.NGram, "sample", None)
    loaded = cb.load(tmp_path / "words")
    assert np.array_equal(loaded.spectrum().mass, model.spectrum().mass)
    with pytest.raises(TypeError):  # another temperature needs its own
        loaded.tempered(2).spectrum()
