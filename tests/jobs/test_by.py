"""`--by` on files of scores and on models."""

import csv
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
from worlds import Lookup, assert_same, long_tail, lookup, only, sentences, write_rows

import calibrant as cb


def sizes(result, by):
    return {
        item["value"]: next(iter(item["models"].values()))["observations"]
        for item in result["slices"]
        if item["by"] == by
    }


def audited(result):
    return {item["by"] for item in result["slices"] if all(model["calibration"] for model in item["models"].values())}


@pytest.fixture
def rows(rng, cli):
    found = [
        {"text": text, "domain": ["chat", "code", None][at % 3], "meta": {"year": 2020 + at % 2}, "long": "x" * 200}
        for at, text in enumerate(sentences(rng, 60))
    ]
    write_rows("one.jsonl", found[:40]), write_rows("two.jsonl", found[40:])
    return found


@pytest.fixture
def models(tiny_models, monkeypatch):
    monkeypatch.setattr("calibrant._text.model.SHARD_CHARACTERS", 500)
    return [f"{name}=hf:{folder}" for name, folder in zip("ab", tiny_models, strict=True)]


DATA = ("--data", "first=one.jsonl", "--data", "two.jsonl", "--loss", "log")
BY = ("--by", "domain", "--by", "meta.year", "--by", "file", "--by", "position", "--by", "class")


def test_models_are_sliced_live_saved_and_from_a_checkpoint(cli, rows, models):
    live = cli("evaluate", *models, *DATA, *BY, "--json").json
    lengths = np.array([len(row["text"]) for row in rows])
    assert sizes(live, "domain") == {"chat": lengths[::3].sum(), "code": lengths[1::3].sum(), None: lengths[2::3].sum()}
    assert sizes(live, "file") == {"first": lengths[:40].sum(), "two.jsonl": lengths[40:].sum()}
    assert sizes(live, "meta.year").keys() == {"2020", "2021"} and sizes(live, "position")["1"] == 60
    assert audited(live) == {"domain", "meta.year", "file"}
    assert [row["count"] for row in live["models"]["a"]["classes"]["items"] if row["name"] == " "] == [
        sum(row["text"].count(" ") for row in rows)
    ]
    moved = live["comparisons"][0]["most_different"][0]
    assert "".join(moved["tokens"]) in rows[int(moved["document"])]["text"] and moved["tokens"]
    for _ in range(2):
        assert_same(cli("evaluate", *models, *DATA, *BY, "--checkpoint", "kept", "--json").json, live)
    assert "by was" in cli("evaluate", *models, *DATA, "--checkpoint", "kept", status=2).err
    for name, model in zip("ab", models, strict=True):
        cli("score", model, *DATA, "--by", "domain", "--by", "class", "-o", f"{name}.parquet")
    saved = cli("evaluate", "a.parquet", "b.parquet", "--loss", "log", *BY, "--json")
    assert audited(saved.json) == {"domain"} and "Score with --by file" in saved.err
    for item in live["slices"]:
        for model in item["models"].values() if item["by"] != "domain" else ():
            model["calibration"] = None
    assert_same(saved.json, live)
    assert (
        "its fields are 'domain', 'meta.year', 'file', 'position'"
        in cli("evaluate", "a.parquet", "--by", "long", status=2).err
    )


@pytest.mark.slow
@pytest.mark.parametrize("how", [(), ("--protocol", "joined"), ("--reference", "REF")])
def test_workers_change_nothing(cli, rows, models, how):
    command = [
        "evaluate",
        *models["REF" in how :],
        *DATA,
        *BY,
        *(word.replace("REF", models[0]) for word in how),
        "--json",
    ]
    assert_same(cli(*command, "--workers", "2").json, cli(*command).json, rel=1e-4)


def test_a_reference_gives_each_slice_a_kl_and_early_stopping_keeps_slices(cli, rows, models):
    result = cli("evaluate", models[1], "--reference", models[0], *DATA, "--by", "position", "--json").json
    parts = [
        (item["models"]["b"]["observations"], item["models"]["b"]["reference"]["kl"]["mean"])
        for item in result["slices"]
    ]
    counts, kls = np.array(parts).T
    assert np.average(kls, weights=counts) == pytest.approx(result["models"]["b"]["reference"]["kl"]["mean"])
    assert list(kls) == sorted(kls, reverse=True)
    early = cli("evaluate", *models, *DATA, "--by", "domain", "--until-settled", "--json").json
    assert sum(sizes(early, "domain").values()) == early["models"]["a"]["observations"]


def test_position_is_the_context_that_the_model_saw(rng):
    model, logits = lookup(rng.normal(size=(128, 128)), window=8, stride=4), rng.normal(size=(128, 128))
    rows = [{"prompt": "abc", "completion": "d" * 12, "kind": at % 2} for at in range(8)]
    scores = {"short": cb.score(model, rows), "long": cb.score(lookup(logits), rows)}
    found = {item.value: item for item in cb.evaluate(scores, by="position").slices}
    assert {value: item.models["long"].observations // 8 for value, item in found.items()} == {"4-7": 4, "8-15": 8}
    assert found["8-15"].comparisons[0].difference is None and "windows" in found["8-15"].comparisons[0].reason
    assert [item.comparisons[0].difference is not None for item in cb.evaluate(scores, by="kind").slices] == [True] * 2


def test_an_end_token_that_comes_too_seldom_is_named(rng):
    texts = ["".join(rng.choice(list("abcdefg"), 20)) + "." for _ in range(400)]
    logits = np.full((1, 128), -np.inf)
    logits[0, [ord("."), *range(97, 104)]] = np.log([0.01, *[0.99 / 7] * 7])
    found = only(cb.evaluate(cb.score(lookup(logits), texts, by_class=True), by="class")).classes
    assert [row.name for row in found.items if row.status == "outside"] == ["."]
    mended = cb.calibrate(lookup(logits), texts, class_bias=True)
    assert only(cb.evaluate(cb.score(mended, texts, by_class=True), by="class")).classes.verdict != "miscalibrated"


def test_bad_fields_are_refused_before_a_model_is_opened(cli, rows, models, monkeypatch):
    monkeypatch.setattr(Lookup, "encode", pytest.fail)
    write_rows("many.jsonl", [{"text": "a b", "url": f"u{at}"} for at in range(1001)])
    for data, by, message in (
        ("one.jsonl", "domian", "its fields are 'domain', 'meta.year', 'long', 'file', 'position', 'class'"),
        ("one.jsonl", "text", "--by class"),
        ("many.jsonl", "url", "limit of 1,000 values"),
    ):
        assert message in cli("evaluate", *models, "--data", data, "--by", by, status=2).err


def test_tables_of_scores(cli):
    for name, shift in (("a", 0), ("b", 1)):
        Path(name).mkdir()
        for part in ("x", "y"):
            lines = [
                f"{-1 - shift * (at % 2) - at % 7 / 9},{part}{at // 4},{['en', ' fr'][at // 4 % 2]},{at % 4},w{at % 3}"
                for at in range(80)
            ]
            Path(f"{name}/{part}.csv").write_text("\n".join(["logprob,doc,Language,position,token", *lines]))
    command = ["evaluate", "a=a/*.csv", "b=b/*.csv", "--by", "language", "--by", "file", "--by", "position"]
    run = cli(*command, "--json", "--report", "all.csv", "--report", "all.md", "--report", "all.tex")
    assert (sizes(run.json, "language"), sizes(run.json, "file")) == ({"en": 80, "fr": 80}, {"x.csv": 80, "y.csv": 80})
    assert sizes(run.json, "position") == {"0": 40, "1": 40, "2-3": 80} and "not used" not in run.err
    records = list(csv.DictReader(io.StringIO(Path("all.csv").read_text())))
    assert {(row["by"], row["value"]) for row in records if row["by"] != "position"} == {
        ("", ""),
        ("language", "en"),
        ("language", "fr"),
        ("language", ""),
        ("file", "x.csv"),
        ("file", "y.csv"),
        ("file", ""),
    }
    assert "By language: b minus a in log" in Path("all.md").read_text() and "unweighted" in Path("all.tex").read_text()
    assert "'token' is the outcome" in cli("evaluate", "a/x.csv", "--by", "token", status=2).err
    assert "its fields are 'Language'" in cli("evaluate", "a/x.csv", "--by", "lang", status=2).err


def test_counted_words_stay_apart_by_slice(cli):
    Path("model.csv").write_text("word,count\na,3\nb,1\n")
    Path("data.csv").write_text("word,count,source\na,30,x\nb,10,x\na,5,y\nb,20,y\na,1,y\n")
    result = cli("evaluate", "model.csv", "--data", "data.csv", "--by", "source", "--by", "class", "--json").json
    assert sizes(result, "source") == {"x": 40, "y": 26}
    assert [row["count"] for row in result["models"]["model"]["classes"]["items"]] == [36, 30, 0]


def test_arrays_and_harness_files(cli, rng):
    np.savez(
        "own.npz", logits=rng.normal(size=(12, 5, 4)), targets=rng.integers(4, size=(12, 5)), domain=list("ab") * 6
    )
    run = cli("evaluate", "own.npz", "--by", "domain", "--by", "file", "--by", "class", "--json")
    assert sizes(run.json, "domain") == {"a": 30, "b": 30} and audited(run.json) == {"domain", "file"}
    assert "not used" not in run.err and "is the outcome" in cli("evaluate", "own.npz", "--by", "targets", status=2).err
    answers = [[["-1", "False"], [f"-{1 + at % 3}", "False"]] for at in range(9)]
    write_rows(
        "samples.jsonl",
        [
            {"doc_id": at, "doc": {"subject": "xy"[at % 2]}, "target": 0, "filtered_resps": own}
            for at, own in enumerate(answers)
        ],
    )
    for flags in ((), ("--renormalise",)):
        assert sizes(cli("evaluate", "samples.jsonl", "--by", "subject", *flags, "--json").json, "subject") == {
            "x": 5,
            "y": 4,
        }


def write_predictions(name, logits, targets, order):
    lines = [",".join([f"c{label}", *map(str, row[order])]) for row, label in zip(np.exp(logits), targets, strict=True)]
    Path(name).write_text("\n".join([",".join(["y_true", *(f"prob_c{at}" for at in order)]), *lines]))


@pytest.mark.parametrize("groups", ["groups.csv", "groups.json", "lists.json"])
def test_a_classifier_is_audited_and_repaired_from_its_table(cli, rng, groups):
    write_predictions("valid.csv", *long_tail(rng, 3000, 12, 0.2)[:2], np.arange(12))
    write_predictions("test.csv", *long_tail(rng, 3000, 12, 0.2)[:2], rng.permutation(12))
    rare = [f"c{at}" for at in range(8, 12)]
    Path("groups.csv").write_text("Class, Group\n" + "".join(f"{name} , rare\n" for name in rare))
    Path("groups.json").write_text(json.dumps(dict.fromkeys(rare, "rare")))
    Path("lists.json").write_text(json.dumps({"rare": rare}, indent=1))
    by = ("--by", "class", "--class-groups", groups, "--fail-if-miscalibrated")
    assert re.search(r"\n rare .* underpredicted", cli("evaluate", "test.csv", *by, status=1).out)
    said = cli("calibrate", "valid.csv", "--class-bias", "--class-groups", groups, "--floor", "1e-7", "-o", "map").out
    assert "at least 1e-07" in said and "for 12 classes" in said
    assert "at least 1e-07" in cli("evaluate", "test.csv,map=map", *by, "--details").err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,rare\n1,rare\n", "class and group"),
        ("class,group\n0,a\n0,b\n", "in both"),
        ("class,group\nz,a\n", "none of the classes"),
    ],
)
def test_bad_files_of_groups(cli, text, message):
    Path("groups.csv").write_text(text)
    Path("own.csv").write_text("y_true,p0,p1\n0,0.5,0.5\n1,0.25,0.75\n")
    assert message in cli("evaluate", "own.csv", "--by", "class", "--class-groups", "groups.csv", status=2).err


def test_biases_from_a_positive_column_follow_their_classes(cli, rng):
    logits = rng.normal(size=3000)
    rows = list(zip(1 / (1 + np.exp(-logits - 1)), (logits > rng.logistic(size=3000)).astype(int), strict=True))
    Path("one.csv").write_text("y_prob,label\n" + "".join(f"{q},{y}\n" for q, y in rows))
    for name, header in (("turned", "p1,p0"), ("named", "yes,no")):
        Path(f"{name}.csv").write_text(f"{header},label\n" + "".join(f"{q},{1 - q},{y}\n" for q, y in rows))
    cli("calibrate", "one.csv", "--class-bias", "-o", "map")
    found = cli("evaluate", "one.csv", "turned.csv", "--map", "map", "--json").json
    assert found["comparisons"][0]["difference"]["mean"] == pytest.approx(0, abs=1e-9)
    named = cli("evaluate", "named.csv,map=map", "--json").json["models"]["named+map"]
    assert named["losses"]["log"]["raw"]["mean"] == pytest.approx(found["ranking"][0]["value"]["mean"])
