"""Gates that need evidence, and what the others say when they have none."""

import csv
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy.special import expit, logit
from worlds import binary_logprob, clicks, corpus, table, zipf

import calibrant as cb
from calibrant._analysis.criteria import Criteria
from calibrant._analysis.summary.stream import summarise_all
from calibrant._base.options import GateOptions
from calibrant._checks.result import build_result


def pair(harm, tokens=4):
    """Two models' scores, which differ by so much in each document."""
    documents = np.repeat(np.arange(len(harm)), tokens)
    base = 3 + np.sin(documents)
    return {
        "base": cb.Scores(-base, documents=documents),
        "new": cb.Scores(-base - np.asarray(harm)[documents], documents=documents),
    }


def saved(scores):
    for name, own in scores.items():
        own.save(f"{name}.parquet")
    return [f"{name}.parquet" for name in scores]


def check(harm, margin):
    return gate(pair(harm, 1), require_no_worse=margin).checks[0]


def gate(scores, by=None, losses="log", **gates):
    criteria = replace(Criteria.of(losses, by=by), gates=GateOptions(**gates))
    return build_result(summarise_all(scores, criteria), criteria).gate


def spread(mean, size, count):
    return mean + size * np.resize([-1, 1, 0], count)


@pytest.mark.parametrize(
    ("harm", "margin", "status", "words"),
    [
        (
            spread(0, 0.01, 60),
            "0.01",
            0,
            "passed: new is no worse than base by more than 0.01.* under 5% of them could be missed",
        ),
        (spread(-0.5, 0.3, 21), "0", 0, "passed: "),
        (np.zeros(20), "0", 0, "passed: "),
        (np.zeros(19), "0", 1, "failed: too little data.*at least 20.*: 1 more"),
        (spread(0.1, 0.3, 8), "1%", 1, "failed: too little data.*more would show it to be over the margin"),
        (spread(0, 0.1, 30), "0.01", 1, "failed: too little data.* more would pass"),
        (spread(0.1, 0.01, 30), "0.01", 1, "failed: new is worse than base by more than 0.01"),
        (spread(0.1, 0.001, 30), "10.3%", 1, r"is worse .* perplexity is \+10.5%"),
        (spread(0.1, 0.001, 30), " 10.7 % ", 0, "passed: "),
        (np.append(np.zeros(30), np.inf), "1%", 1, "failed: new is worse"),
    ],
)
def test_a_pass_takes_evidence(cli, harm, margin, status, words):
    assert re.search(words, cli("evaluate", *saved(pair(harm)), "--require-no-worse", margin, status=status).err)


def test_one_long_document_among_short_ones_is_too_little(cli):
    documents = np.append(np.zeros(1000, int), np.arange(1, 30))
    scores = dict.fromkeys("ab", cb.Scores(np.full(1029, -1.0), documents=documents))
    assert "too little data" in cli("evaluate", *saved(scores), "--require-no-worse", "0.1", status=1).err


@pytest.mark.parametrize("margin", ["-1", "nan", "inf", "one", "1%%", "0,01"])
def test_bad_margins_are_refused_before_any_reading(cli, margin):
    assert "such as 1%" in cli("evaluate", "a", "b", f"--require-no-worse={margin}", status=2).err


def test_what_cannot_be_judged_does_not_pass(cli):
    files = saved(pair(spread(-0.1, 0.01, 30)))
    assert (
        "rewards overconfidence" in cli("evaluate", *files, "--loss", "linear", "--require-no-worse", "1", status=2).err
    )
    assert cb.run(files, loss="linear", require_no_worse="1%").gate.passed
    huge = saved({"near": cb.Scores([-1] * 30), "far": cb.Scores([-1] * 29 + [-1e200])})
    assert "has no interval" in cli("evaluate", *huge, "--loss", "log", "--fail-if-worse", "1", status=2).err
    assert "needs a baseline" in cli("evaluate", files[0], "--require-no-worse", "1", status=2).err
    cut = {
        f"in{n}": cb.Scores(np.full(30 * n, -1 / n), documents=np.arange(30 * n) // n, nbytes=[2 // n] * 30 * n)
        for n in (1, 2)
    }
    assert "give a margin in bits-per-byte" in cli("evaluate", *saved(cut), "--require-no-worse", "1%", status=2).err
    assert cb.run(saved(cut), require_no_worse=0.01).gate.passed


def test_a_sharpened_worse_model_does_not_pass_under_an_improper_loss(cli, rng):
    logits, targets, documents = corpus(rng, length=300)
    models = {"base": logits, "new": 3 * (logits + 0.7 * rng.normal(size=logits.shape))}
    files = saved({name: cb.from_logits(x, targets, documents=documents) for name, x in models.items()})
    found = cb.run(files, loss="linear", require_no_worse=0.001)
    assert found.comparisons[0].raw_difference.low > 0 and not found.gate
    assert "calibrated linear" in found.gate.checks[0].reason


def test_the_older_gates_say_what_they_have_not_shown(cli, rng):
    said = cli("evaluate", *saved(pair(spread(0.1, 0.3, 8))), "--fail-if-worse", "0.01").err
    assert "new is not shown to be worse than base" in said and "so it may be" in said
    said = gate(pair(spread(-0.1, 0.01, 8)), fail_if_worse="0.01").checks[0].reason
    assert "That is within the margin, but the data is too little" in said and "may be worse" not in said
    logits, targets, documents = corpus(rng)
    scales = {"true": 1, "sharp": 1.5, "sharper": 2, "flat": 0.5}
    true, sharp, sharper, flat = saved(
        {name: cb.from_logits(k * logits, targets, documents=documents) for name, k in scales.items()}
    )
    assert "not shown to be miscalibrated" in cli("evaluate", true, "--fail-if-miscalibrated").err
    for baseline, same in ((sharp, True), (flat, False), (true, False)):
        assert (
            "has the same flaw" in cli("evaluate", baseline, sharper, "--fail-if-miscalibrated", status=1).err
        ) == same


@pytest.mark.parametrize(("gate", "passed"), [({"require_no_worse": 0.03}, True), ({"fail_if_worse": 0.015}, False)])
def test_an_early_stop_waits_for_its_gate(cli, rng, gate, passed):
    """The second model is 0.022 nats worse, which shows well before either limit does."""
    table(zipf(50)).save("first"), table(zipf(50, 1.16)).save("second")
    Path("draws.csv").write_text("outcome\n" + "\n".join(map(str, table(zipf(50)).sample(100_000, rng=rng))))
    alone, gated = (
        cb.run(["first", "second"], "draws.csv", loss="log", until_settled=True, **more) for more in ({}, gate)
    )
    assert alone.settings["stopping"]["rows_scored"] < gated.settings["stopping"]["rows_scored"] < 100_000
    assert gated.gate.passed == passed


def test_every_gate_is_in_every_report(cli):
    reports = [f"r.{ending}" for ending in ("html", "md", "tex", "json", "csv")]
    flags = ["--fail-if-worse", "0.01", "--require-no-worse", "1%", *(f"--report={name}" for name in reports)]
    found = cli("evaluate", *saved(pair(spread(0.1, 0.3, 8))), *flags, "--json", status=1).json["gate"]
    assert [(own["name"], own["passed"]) for own in found["checks"]] == [
        ("fail-if-worse", True),
        ("require-no-worse", False),
    ]
    for text in (Path(name).read_text() for name in reports[:-1]):
        assert "not shown to be worse" in text and "too little data" in text
    rows = csv.DictReader(Path("r.csv").read_text().splitlines())
    assert [(row["loss"], row["mean"]) for row in rows if row["basis"] == "gate"] == [
        ("fail-if-worse", "1.0"),
        ("require-no-worse", "0.0"),
    ]


LOGPROB = st.one_of(st.floats(-6, 0), st.floats(-0.05, 0), st.sampled_from([-np.inf, -1e200, -1000.0, 0.0]))


@settings(max_examples=80)
@given(
    seed=st.integers(0, 2**32),
    size=st.sampled_from([24, 60, 400]),
    tokens=st.sampled_from([None, 1, 3]),
    margin=st.sampled_from([0, 0.02, 0.3, "1%", "30%"]),
    odd=st.lists(st.tuples(st.sampled_from(["base", "new"]), st.integers(0, 23), LOGPROB), max_size=4),
    worst=st.sampled_from([0.1, 3.0, 1000.0, 1e200, np.inf]),
    every_slice=st.booleans(),
)
def test_more_harm_never_turns_a_failure_into_a_pass(seed, size, tokens, margin, odd, worst, every_slice):
    """The candidate goes down a ladder from far better to far worse, and some of its rows fall much further."""
    rng = np.random.default_rng(seed)
    values = {"base": -rng.exponential(rng.choice([0.03, 1, 4]), size)}
    values["new"] = np.minimum(values["base"] * rng.uniform(0, 0.8, size) + rng.normal(0, 0.01, size), 0)
    for name, row, value in odd:
        values[name][row] = value
    units = np.arange(size) // (tokens or 1)
    shared = {"documents": units if tokens else None, "slices": {"s": units % 2}}
    outcomes = []
    for _ in range(8):
        scores = {name: cb.Scores(column, **shared) for name, column in values.items()}
        checks = gate(scores, "s", require_no_worse=margin, fail_if_worse=margin, every_slice=every_slice).checks
        outcomes.append([check.passed is True for check in checks])
        values["new"] = values["new"] - rng.exponential(rng.choice([0.005, 0.1, 1]), size) * (rng.random(size) < 0.7)
        values["new"][rng.integers(size)] -= worst if rng.random() < 0.25 else 0
    assert (np.diff(np.array(outcomes, int), axis=0) <= 0).all(), outcomes


def test_one_terrible_row_or_one_zero_in_the_baseline_passes_nothing(rng):
    base = -rng.uniform(2, 4, 100)
    terrible = {"base": cb.Scores(base), "new": cb.Scores(np.append(-1000, base[1:] - 1))}
    assert gate(terrible, fail_if_worse=0.01).checks[0].passed is False
    zero = {"base": cb.Scores(np.append(-np.inf, base[1:])), "new": cb.Scores(base - 1)}
    assert [check.passed for check in gate(zero, fail_if_worse=0.01, require_no_worse=0.01).checks] == [None, False]
    unsmoothed = cb.Scores(np.where(np.arange(100) < 10, -np.inf, base))
    assert gate({"base": unsmoothed, "new": cb.Scores(base - 1)}, require_no_worse=0.01).passed


def test_a_sample_with_no_event_passes_no_gate_that_an_event_would_decide(rng):
    risks, _ = clicks(rng, 400, 0.002)
    scores = {name: cb.Scores(np.log1p(-factor * risks)) for name, factor in (("base", 1), ("new", 0.5))}
    (found,) = gate(scores, require_no_worse=1e-4).checks
    assert not found.passed and re.search("too little data.*more would pass", found.reason)
    assert gate(dict(zip(("base", "new"), reversed(scores.values()), strict=True)), fail_if_worse=0).passed


@pytest.mark.parametrize("name", ["require_no_worse", "fail_if_worse"])
@pytest.mark.parametrize("kind", ["probabilities", "scores with labels and users"])
def test_a_percentage_is_of_a_classifiers_loss(rng, name, kind):
    risks, _ = clicks(rng, 200_000, 0.01)
    risks = expit(logit(risks) * 2 + 4)
    events = rng.random(len(risks)) < risks
    models = {"base": risks, "new": np.full(len(risks), risks.mean())}
    scores = {
        key: cb.from_probabilities(np.c_[1 - q, q], events.astype(int))
        if kind == "probabilities"
        else cb.Scores(binary_logprob(q, events), text=events.astype(int), documents=np.arange(len(q)) // 5)
        for key, q in models.items()
    }
    base, new = (-own.logprob.mean() for own in scores.values())
    (found,) = gate(scores, **{name: "5%"}).checks
    assert new - base < 0.05 and not found.passed and f"log loss is +{100 * (new / base - 1):.3g}%" in found.reason
    assert gate(scores, **{name: f"{200 * (new / base - 1)}%"}).passed


def test_a_percentage_is_of_the_perplexity_per_word_of_an_arpa_model(cli, rng):
    for name, word in (("main", 0.25), ("new", 0.249)):
        lines = "".join(f"{np.log10(word)}\t{text}\n" for text in ("fox", "owl", "hen"))
        lines += f"{np.log10(0.2)}\t</s>\n{np.log10(0.8 - 3 * word)}\t<unk>\n"
        Path(f"{name}.arpa").write_text(f"\\data\\\nngram 1=6\n\n\\1-grams:\n-99\t<s>\n{lines}\n\\end\\\n")
    Path("d.txt").write_text("".join(" ".join(rng.choice(["fox", "owl"], 20 + at % 3)) + "\n" for at in range(40)))
    command = ("evaluate", "main.arpa", "new.arpa", "--data", "d.txt")
    assert "perplexity per word is +0.383%" in cli(*command, "--require-no-worse", "1%").err
    assert "is worse" in cli(*command, "--fail-if-worse", "0.3%", status=1).err


def test_a_slice_that_is_worse_is_named_and_fails_every_slice(cli, rng):
    base, topic = -rng.uniform(2, 4, 3000), np.where(np.arange(3000) < 40, "law", "news")
    new = base + rng.normal(0, 0.02, 3000) - 0.2 * (topic == "law")
    files = saved({name: cb.Scores(x, slices={"topic": topic}) for name, x in (("base", base), ("new", new))})
    for flag in ("--require-no-worse", "--fail-if-worse"):
        command = ("evaluate", *files, "--by", "topic", flag, "1%")
        assert re.search(
            r"passed: .* But it is worse, by 2\d.\d% of perplexity, where topic is 'law'", cli(*command).err
        )
        said = cli(*command, "--every-slice", "--json", status=1)
        assert "failed: where topic is 'law', new is worse than base by more than 1%" in said.err
        assert [(check["by"], check["passed"]) for check in said.json["gate"]["checks"]] == [
            (None, True),
            ("topic", False),
        ]
        assert "in every slice by topic. The smallest is 'law'" in cli(*command[:-1], "40%", "--every-slice").err
    assert "give --by" in cli("evaluate", *files, "--fail-if-worse", "1%", "--every-slice", status=2).err
    assert "give one" in cli("evaluate", *files, "--by", "topic", "--every-slice", status=2).err


def test_every_slice_holds_kl_and_calibration_too(cli, rng):
    logits, targets, documents = corpus(rng, documents=400, length=30, vocabulary=10)
    is_harmed = documents < 40
    np.savez("p.npz", logits=logits, targets=targets, documents=documents)
    np.savez(
        "q.npz", logits=logits * (1 + 0.7 * is_harmed[:, None]), targets=targets, documents=documents, odd=is_harmed
    )
    for flags in (("--max-kl", "10%", "--reference", "p.npz"), ("--fail-if-miscalibrated", "--tolerance", "0.6")):
        assert "where odd is 'true'; --every-slice" in cli("evaluate", "q.npz", "--by", "odd", *flags).err
        assert (
            "failed: where odd is 'true'"
            in cli("evaluate", "q.npz", "--by", "odd", *flags, "--every-slice", status=1).err
        )


def test_the_calibration_gate_sees_classes_that_were_not_asked_for(tmp_path):
    np.savez(tmp_path / "even.npz", logits=np.zeros((2000, 2)), targets=(np.arange(2000) % 10 == 0).astype(int))
    (found,) = cb.run(tmp_path / "even.npz", fail_if_miscalibrated=True).gate.checks
    assert not found.passed and "by class" in found.reason


def test_fail_if_worse_does_not_judge_what_the_verdict_withholds(rng):
    logits, targets, _ = corpus(rng, length=300)
    scores = {"sharp": cb.from_logits(2 * logits, targets), "truth": cb.from_logits(logits, targets)}
    assert gate(scores, losses="linear", fail_if_worse=0.01).checks[0].passed is None
    noise = cb.from_logits(rng.normal(size=logits.shape), targets)
    assert gate({"truth": scores["truth"], "new": noise}, losses="linear", fail_if_worse=0.01).checks[0].passed is False
    assert gate(pair(spread(0.1, 0.3, 5)), fail_if_worse=0.01).checks[0].passed is None
    failing = pair(np.zeros(30))
    failing["new"] = failing["new"].with_origin(failed=70)
    assert "70 of its requests failed" in gate(failing, require_no_worse="1%").checks[0].reason


def test_one_odd_row_of_the_baseline_does_not_hide_a_broad_harm(rng):
    base, field = -rng.uniform(2, 4, 1000), np.where(np.arange(1000) < 100, "small", "big")
    odd = np.where(np.arange(1000) == 500, -15, base)
    scores = {
        name: cb.Scores(x, slices={"s": field}) for name, x in (("base", odd), ("new", base - 0.5 * (field == "small")))
    }
    assert gate(scores, "s", fail_if_worse="10%", every_slice=True).checks[1].passed is False
    odd[500] = -30
    assert not gate({"base": cb.Scores(odd), "new": cb.Scores(base - 0.3)}, fail_if_worse=0.01)


def test_as_many_more_rare_events_as_it_asks_for_pass(rng):
    def judge(rows):
        scores = cb.Scores(binary_logprob(*clicks(rng, rows, 0.01)))
        return gate({"base": scores, "new": scores}, require_no_worse="5%").checks[0]

    more = int(re.search(r"about ([\d,]+) more would pass", judge(500).reason)[1].replace(",", ""))
    assert np.mean([judge(500 + more).passed for _ in range(20)]) >= 0.8


def test_a_slice_that_lacks_the_gated_figure_is_not_judged(cli, rng):
    table(zipf(50)).save("p"), table(zipf(50, 1.01)).save("q")
    rows = (f"{outcome},{at % 2}" for at, outcome in enumerate(table(zipf(50)).sample(400, rng=rng)))
    Path("d.csv").write_text("outcome,s\n" + "\n".join(rows))
    options = {"reference": "p", "rank_by": "kl", "by": "s", "require_no_worse": 0.1}
    assert cb.run(["p", "q"], "d.csv", max_kl="0.6%", **options).gate.passed
    assert cb.run(["p", "q"], "d.csv", every_slice=True, **options).gate.checks[1].passed is None


def test_an_early_stop_waits_for_every_slice(cli, rng):
    words = np.array([f"w{k}" for k in range(50)])
    cb.Table(words, np.ones(50)).save("main"), cb.Table(words, np.where(np.arange(50) < 25, 50, 1)).save("new")
    rows = [f"{word},news" for word in rng.choice(words[:25], 9000)] + [
        f"{word},law" for word in rng.choice(words[25:], 40)
    ]
    Path("d.csv").write_text("word,topic\n" + "\n".join(rows))
    for name in ("require_no_worse", "fail_if_worse"):
        options = {"by": "topic", "every_slice": True, "until_settled": True, name: "50%"}
        assert cb.run(["main", "new"], "d.csv", loss="log", **options).gate.checks[1].passed is False


def test_an_early_stop_does_not_pass_before_a_rare_harm_could_show(cli, rng):
    """Perplexity is 3.4% worse, all in 3% of the draws."""
    words, q = np.array([f"w{k}" for k in range(100)]), np.where(np.arange(100) < 3, np.exp(-2), 1)
    cb.Table(words, np.ones(100)).save("main"), cb.Table(words, q).save("new")
    Path("d.txt").write_text("\n".join(rng.choice(words, 5000)))
    for seed in range(6):
        found = cb.run(["main", "new"], "d.txt", loss="log", require_no_worse="1%", until_settled=True, seed=seed)
        assert not found.gate.passed and found.comparisons[0].winner == "main"


@pytest.mark.slow
def test_a_model_just_beyond_the_margin_seldom_passes(rng):
    for count in (20, 50, 200, 1000):
        normal = np.mean([check(rng.normal(0.0101, 0.05, count), 0.01).passed for _ in range(500)])
        rare = np.mean(
            [check(rng.normal(0, 0.01, count) + 0.505 * (rng.random(count) < 0.02), 0.01).passed for _ in range(500)]
        )
        print(
            f"{count} documents: it passes in {normal:.1%} of runs, and in {rare:.1%} if 2% of them have all the harm"
        )
        assert normal <= 0.05 and rare <= 0.98**count + 0.1


@pytest.mark.slow
def test_as_much_more_data_as_it_asks_for_passes(rng):
    pilot = rng.normal(size=30)
    reason = check(0.05 * (pilot - pilot.mean()) / pilot.std(ddof=1), 0.01).reason
    count = 30 + int(re.search(r"about (\d+) more would pass", reason)[1])
    assert np.mean([check(rng.normal(0, 0.05, count), 0.01).passed for _ in range(1000)]) == pytest.approx(
        0.8, abs=0.04
    )
