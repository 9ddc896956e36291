"""Gates that need evidence, and what the others say when they have none."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
from worlds import corpus, table, zipf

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
    criteria = Criteria.of("log")
    summary = summarise_all(pair(harm, 1), criteria)
    return build_result(summary, criteria, GateOptions(require_no_worse=margin)).gate.checks[0]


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
        (spread(0.1, 0.3, 5), "1%", 1, "failed: too little data.*more would show it to be over the margin"),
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
    said = cli("evaluate", *saved(pair(spread(0.1, 0.3, 5))), "--fail-if-worse", "0.01").err
    assert "new is not shown to be worse than base" in said and "so it may be" in said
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
    found = cli("evaluate", *saved(pair(spread(0.1, 0.3, 5))), *flags, "--json", status=1).json["gate"]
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


@pytest.mark.slow
def test_a_model_just_beyond_the_margin_seldom_passes(rng):
    for count in (20, 50, 200, 1000):
        normal = np.mean([check(rng.normal(0.0101, 0.05, count), 0.01).passed for _ in range(2000)])
        rare = np.mean(
            [check(rng.normal(0, 0.01, count) + 0.505 * (rng.random(count) < 0.02), 0.01).passed for _ in range(2000)]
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
