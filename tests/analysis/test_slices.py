"""Slices of the data, and the documents that differ most."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy.special import log_softmax
from worlds import assert_same, corpus, covers, draw_rows, only, table, zipf

import calibrant as cb
from calibrant._core.columns import CHUNK_ROWS

NAMES = np.array(list("abcdefgh"))


def by_value(result):
    return {item.value: item for item in result.slices}


def pooled(result):
    return {key: value for key, value in result.to_dict().items() if key in ("models", "comparisons")}


@pytest.mark.parametrize("documents", [True, False])
def test_a_slice_has_the_figures_of_its_rows_alone_and_the_whole_is_unchanged(rng, documents):
    logits, targets, owner = corpus(rng, documents=60)
    other, domain = logits * 1.2 + rng.normal(size=logits.shape) / 4, NAMES[owner % 3]

    def evaluated(rows, **by):
        shared = {"documents": owner[rows] if documents else None, "slices": {"domain": domain[rows]} if by else None}
        scores = {
            name: cb.from_logits(own[rows], targets[rows], reference=logits[rows] / 1.1, **shared)
            for name, own in {"a": logits, "b": other}.items()
        }
        return cb.evaluate(scores, **by)

    whole = evaluated(slice(None), by="domain")
    assert_same(pooled(whole), pooled(evaluated(slice(None))), rel=1e-9)
    for item in whole.slices:
        alone = evaluated(domain == item.value)
        for found, wanted in zip(item.models.values(), alone.models.values(), strict=True):
            assert (found.observations, found.documents) == (wanted.observations, wanted.documents)
            assert found.reference.kl.mean == pytest.approx(wanted.reference.kl.mean)
            assert found.losses["linear"].raw.mean == pytest.approx(wanted.losses["linear"].raw.mean)
            assert found.losses["log"].raw.low < wanted.losses["log"].raw.low
            audits = [own.calibration for own in (found, wanted)]
            masses = [np.array([(b.log10_high, b.count, b.expected) for b in own.buckets]) for own in audits]
            np.testing.assert_allclose(*masses, rtol=1e-6)
            assert audits[0].expected_surprisal.mean == pytest.approx(audits[1].expected_surprisal.mean, rel=1e-4)
        gaps = [[pair.raw_difference.mean for pair in own.comparisons] for own in (item, alone)]
        assert gaps[0] == pytest.approx(gaps[1])
        assert [pair.winner for pair in item.comparisons] == ["a", "a", None, None]


@settings(max_examples=12)
@given(seed=st.integers(0, 100), documents=st.sampled_from([0, 30, 300]), step=st.sampled_from([37, 400]))
def test_batches_chunks_and_files_change_nothing(tmp_path_factory, seed, documents, step):
    rng, path = np.random.default_rng(seed), tmp_path_factory.mktemp("slices") / "scores.parquet"
    logits, targets = rng.normal(size=(900, 12)) * 2, rng.integers(12, size=900)
    owner = np.sort(rng.integers(documents or 900, size=900))

    def scored(rows):
        fields = {"late": owner[rows] > owner[600], "third": owner[rows] % 3}
        shared = {"documents": owner[rows] if documents else None, "slices": fields, "by_class": True}
        return cb.from_logits(logits[rows], targets[rows], **shared)

    by = ["late", "third", "class", *(["position"] if documents else [])]
    wanted = cb.evaluate(scored(slice(None)), by=by, losses="log").to_dict()
    cb.Scores.concat(scored(slice(at, at + step)) for at in range(0, 900, step)).save(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("calibrant._core.scores.CHUNK_ROWS", 254)
        assert_same(cb.evaluate(cb.load(path), by=by, losses="log").to_dict(), wanted, rel=1e-5)


def eight_slices(rng, harm, each=25, length=40):
    """Two models that are equally good but in slice c, on documents whose difficulties are skewed."""
    owner = np.repeat(np.arange(8 * each), length)
    base, slices = rng.lognormal(1, 0.5, 8 * each)[owner], {"domain": NAMES[owner % 8]}
    losses = [base * rng.gamma(30, 1 / 30, 8 * each)[owner] * rng.exponential(size=len(owner)) ** 0.2 for _ in "ab"]
    losses[1] += harm * (owner % 8 == 2)
    scores = {name: cb.Scores(-own, documents=owner, slices=slices) for name, own in zip("ab", losses, strict=True)}
    return cb.evaluate(scores, losses="log", by="domain")


def test_one_harmed_slice_among_eight_is_found_and_comes_first(rng):
    runs = [eight_slices(rng, 1.0) for _ in range(100)]
    found = sum((run.slices[0].value, run.slices[0].comparisons[0].winner) == ("c", "a") for run in runs)
    print(f"found in {found} of 100 runs")
    assert found >= 85
    assert "It loses most on domain c, and no domain is shown to be better" in " ".join(repr(runs[0]).split())


@pytest.mark.slow
def test_the_intervals_hold_for_all_slices_at_once(rng):
    truth = np.exp(1 + 0.5**2 / 2) * 0.918169  # the last is gamma(1.2)
    runs = [eight_slices(rng, 0.0, length=10) for _ in range(600)]
    false = np.mean([any(item.comparisons[0].winner for item in run.slices) for run in runs])
    missed = np.mean(
        [not all(covers(item.models["a"].losses["log"].raw, truth) for item in run.slices) for run in runs]
    )
    unweighted = np.mean([covers(run.slice_means[0].unweighted, truth) for run in runs])
    print(f"any false winner {false:.1%}, any loss missed {missed:.1%}, unweighted mean covered {unweighted:.1%}")
    assert false <= 0.05 and missed <= 0.05 and unweighted >= 0.93


@pytest.mark.slow
def test_the_true_model_passes_in_every_slice_and_a_sharpened_slice_fails(rng):
    false = found = 0
    for _ in range(100):
        logits, targets, owner = corpus(rng, documents=160, length=60, vocabulary=40)
        shared = {"documents": owner, "slices": {"domain": NAMES[owner % 8]}, "by_class": True}
        sharp = logits * np.where(owner % 8 == 2, 2.0, 1.0)[:, None]
        true, bent = (
            cb.evaluate(cb.from_logits(own, targets, **shared), losses="log", by=["domain", "class"])
            for own in (logits, sharp)
        )
        false += "miscalibrated" in [
            only(true).classes.verdict,
            *(only(item).calibration.verdict for item in true.slices),
        ]
        found += [item.value for item in bent.slices if only(item).calibration.verdict == "miscalibrated"] == ["c"]
    print(f"any false flag in {false} of 100 runs, just the sharpened slice in {found}")
    assert false <= 5 and found >= 95


def test_the_unweighted_mean_counts_each_slice_once():
    result = cb.evaluate(
        cb.Scores([-1.0, -2, -3, -2, -9, -11], slices={"size": list("bbbbss")}), losses="log", by="size"
    )
    (row,) = result.slice_means
    assert (row.pooled.mean, row.unweighted.mean) == pytest.approx((28 / 6, 6.0))
    assert [item.value for item in result.slices] == ["s", "b"]


def test_missing_values_are_one_slice_and_numbers_are_text():
    pandas = pytest.importorskip("pandas")
    values = [1, 1.0, "1", " 1 ", None, np.nan, pandas.NA, "", False]
    result = cb.evaluate(cb.Scores([-1.0] * 9, slices={"kind": values}), by="kind")
    assert {value: only(item).observations for value, item in by_value(result).items()} == {"1": 4, None: 4, "false": 1}


def test_position_doubles_and_has_no_audit(rng):
    logits, targets = rng.normal(size=(30, 20, 5)), rng.integers(5, size=(30, 20))
    result = cb.evaluate(cb.from_logits(logits, targets, documents=range(30)), by="position")
    counts = {value: only(item).observations // 30 for value, item in by_value(result).items()}
    assert counts == {"1": 1, "2-3": 2, "4-7": 4, "8-15": 8, "16-31": 5}
    wanted = np.take_along_axis(log_softmax(logits, -1), targets[..., None], -1)[:, 3:7].mean()
    assert only(by_value(result)["4-7"]).losses["log"].raw.mean == pytest.approx(-wanted)
    assert all(only(item).calibration is None for item in result.slices)


def test_a_field_that_follows_from_the_outcome_is_not_audited(rng):
    logits = rng.normal(size=(2000, 10))
    targets = draw_rows(log_softmax(logits, axis=1), rng)
    scores = cb.from_logits(
        logits, targets, slices={"rare": targets > 7, "label": 9 - targets, "input": logits[:, 0] > 0}
    )
    result = cb.evaluate(scores, by=["rare", "input"])
    assert {item.by for item in result.slices if only(item).calibration} == {"input"}
    assert "seem to follow from the outcome" in " ".join(result.warnings)
    with pytest.raises(cb.CalibrantError, match=r"'label' is the outcome.*--by class"):
        cb.evaluate(scores, by="label")


def test_a_table_is_sliced_under_a_non_local_loss(rng):
    model, source = table(zipf(50)), np.arange(4000) % 2
    draws = np.where(source, rng.choice(50, 4000, p=zipf(50)), rng.integers(50, size=4000))
    found = by_value(cb.evaluate(cb.score(model, draws, slices={"source": source}), losses="quadratic", by="source"))
    alone = only(cb.evaluate(cb.score(model, draws[1::2]), losses="quadratic"))
    assert only(found["1"]).losses["quadratic"].raw.mean == pytest.approx(alone.losses["quadratic"].raw.mean)
    assert [only(found[value]).calibration.verdict == "miscalibrated" for value in "01"] == [True, False]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cb.evaluate(cb.Scores([-1.0], slices={"a": [1], "b": [2]}), by="c"), "no field 'c'.*'a', 'b'"),
        (lambda: cb.evaluate(cb.Scores([-1.0] * 1001, slices={"a": range(1001)}), by="a"), "limit of 1,000 values"),
        (lambda: cb.from_logits(np.zeros((1001, 2)), [0] * 1001, slices={"a": range(1001)}), "limit of 1,000"),
        (lambda: cb.from_logits(np.zeros((3, 2)), [0] * 3, slices={"a": [1, 2]}), r"slices\['a'\] has shape"),
        (lambda: cb.Scores([-1.0], slices={"a": [1, 2]}), "2 entries for 1"),
        (lambda: cb.Scores([-1.0], slices=["a"]), "must map the name"),
        (lambda: cb.Scores([-1.0], slices={"class": [1]}), "--by class"),
        (lambda: cb.evaluate(cb.Scores([-1.0]), by=3), "by has 3"),
        (lambda: cb.evaluate(cb.Scores([-1.0]), by="position"), "no documents"),
        (
            lambda: cb.evaluate({name: cb.Scores([-1.0], slices={"a": [name]}) for name in "xy"}, by="a"),
            "the same values",
        ),
        (
            lambda: cb.evaluate(
                {name: cb.Scores([-1.0], documents=[0], slices={"a": [name]}) for name in "xy"}, by="a"
            ),
            "the same values",
        ),
    ],
)
def test_refusals(make, message):
    with pytest.raises(cb.CalibrantError, match=message):
        make()


@pytest.mark.parametrize("chunk", [254, 1 << 17])
def test_the_most_different_documents_are_those_of_a_direct_sum(rng, monkeypatch, chunk):
    monkeypatch.setattr("calibrant._core.scores.CHUNK_ROWS", chunk)
    owner, (one, two) = np.repeat(np.arange(1500), 3), rng.exponential(size=(2, 4500))
    two[3 * 1400 + 1] += 30
    shared = {"documents": [f"d{label}" for label in owner], "text": [f"t{row}" for row in range(4500)]}
    (pair,) = cb.evaluate({"a": cb.Scores(-one, **shared), "b": cb.Scores(-two, **shared)}, losses="log").comparisons
    parts = np.bincount(owner, one - two) / 4500
    wanted = sorted(np.argsort(parts)[[*range(5), *range(-5, 0)]], key=lambda at: -abs(parts[at]))
    assert [item.document for item in pair.most_different] == [f"d{at}" for at in wanted]
    assert [item.difference for item in pair.most_different] == pytest.approx(parts[wanted])
    assert pair.most_different[0].tokens == ("t4200", "t4201", "t4202")
    assert pair.most_different[0].differences == pytest.approx((one - two)[4200:4203])
    (rows,) = cb.evaluate({"a": cb.Scores(-one), "b": cb.Scores(-two)}, losses="log").comparisons
    assert (rows.most_different[0].document, len(rows.most_different)) == ("4201", 10)
    assert rows.most_different[0].difference == pytest.approx((one - two)[4201] / 4500)


def test_different_tokenizers_are_shaded_where_their_tokens_end_together():
    def scores(pieces, nats):
        text = pieces * 2
        return cb.Scores(
            np.negative(nats * 2), text=text, nbytes=list(map(len, text)), documents=np.repeat([0, 1], len(pieces))
        )

    pair = cb.evaluate(
        {"a": scores(["ab", "c", "de"], [1, 2, 9]), "b": scores(["a", "bc", "d", "e"], [1, 1, 1, 1])}
    ).comparisons[0]
    assert sum(item.difference for item in pair.most_different) == pytest.approx(pair.difference.mean)
    assert pair.most_different[0].tokens == ("abc", "de")
    assert pair.most_different[0].differences == pytest.approx(np.array([1, 7]) / np.log(2))


def test_equal_models_have_no_different_document():
    scores = cb.Scores([-1.0, -2.0, -3.0], documents=[0, 1, 2])
    assert [pair.most_different for pair in cb.evaluate({"a": scores, "b": scores}).comparisons] == [()] * 3


def test_values_that_look_alike_stay_apart_with_a_warning():
    scores = cb.from_probabilities([[0.5, 0.5]] * 4, [0, 1, 1, 0], slices={"site": ["Caf\u00e9", "cafe\u0301."] * 2})
    found = cb.evaluate(scores, by=["site", "class"], class_groups={0: "Night", 1: "night"})
    assert len(found.slices) == 2 and sum("are kept apart" in warning for warning in found.warnings) == 2


def test_dates_short_floats_and_masked_values_name_slices_as_they_print():
    fields = {
        "day": np.array(["2020-01-01", "NaT"], "datetime64[ns]"),
        "rate": np.float32([0.1, 2]),
        "correct": np.ma.array([1, 0], mask=[False, True]),
    }
    found = cb.evaluate(cb.Scores([-2, -1], slices=fields), by=list(fields))
    assert [item.value for item in found.slices] == ["2020-01-01", None, "0.1", "2", "1", None]


@pytest.mark.parametrize("classes", [2, 10])
def test_slices_by_whether_the_prediction_was_right_are_refused(rng, classes):
    logits = 2 * rng.normal(size=(600, classes))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    fields = {"hit": logits.argmax(axis=1) == labels, "correct": rng.random(600) < 0.5, "half": logits[:, 0] > 0}
    scores = cb.from_logits(logits, labels, slices=fields)
    with pytest.raises(cb.CalibrantError, match="'hit' says whether a prediction was right"):
        cb.evaluate(scores, by="hit")
    slices = cb.evaluate(scores, by=["correct", "half"]).slices
    assert [only(part).calibration is not None for part in slices] == [False, False, True, True]


def test_a_field_that_a_later_batch_lacks_is_missing_there():
    first = cb.Scores(np.full(CHUNK_ROWS, -1.0), slices={"d": np.arange(CHUNK_ROWS) % 2})
    assert [part.value for part in cb.evaluate([first, cb.Scores([-2.0] * 9)], by="d").slices] == [None, "0", "1"]
