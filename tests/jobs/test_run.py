"""`calibrant.run`, which is the command `evaluate` in Python."""

import gc
import inspect
import io
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import typer
from worlds import assert_same, corpus, only, sentences, table, zipf

import calibrant as cb
from calibrant._cli import app
from calibrant._files.scores import batch_builder
from calibrant._jobs.plan import Plan
from calibrant._jobs.sources import Source
from calibrant._models.scoring import OutcomeScorer


@pytest.fixture
def tables(cli):
    """Two tables of integers, and draws from the first."""
    table(zipf(200)).save("true")
    table(zipf(200, 1.4)).save("sharp")
    Path("draws.txt").write_text("\n".join(map(str, table(zipf(200)).sample(5000, rng=0))))


@pytest.fixture
def scored(monkeypatch):
    """The sizes of the shards that are scored from now on. Shards are small."""
    sizes, score = [], OutcomeScorer.score

    def counted(scorer, outcomes, **options):
        sizes.append(len(outcomes))
        return score(scorer, outcomes, **options)

    monkeypatch.setattr("calibrant._jobs.scoring.jobs.OUTCOME_SHARD_CHARACTERS", 4000)
    monkeypatch.setattr(OutcomeScorer, "score", counted)
    return sizes


def test_every_option_of_the_command_is_an_argument():
    options = {item.name for item in typer.main.get_command(app).commands["evaluate"].params}
    arguments = inspect.signature(cb.run).parameters
    assert options - {"as_json", "details"} == set(arguments) - {"loss"}
    defaults = {name: getattr(group, name) for group in Plan.groups().values() for name in group.declared()}
    assert {name: arguments[name].default for name in defaults} == defaults


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--loss root --loss log --buckets 8", {"losses": ["root", "log"], "buckets": 8}),
        ("--loss quadratic --confidence 0.9", {"loss": "quadratic", "confidence": 0.9}),
        ("--until-settled --seed 3 --margin 0.01", {"until_settled": True, "seed": 3, "margin": 0.01}),
        ("--checkpoint kept --fail-if-worse 9", {"checkpoint": Path("kept"), "fail_if_worse": 9}),
    ],
)
def test_it_gives_what_the_command_gives(cli, tables, flags, options):
    wanted = cli("evaluate", "true", "b=sharp", "--data", "draws.txt", "--json", *flags.split()).json
    assert cb.run(["true", "b=sharp"], data="draws.txt", **options).to_dict() == wanted
    assert cb.run({"true": Path("true"), "b": "sharp"}, Path("draws.txt"), **options).to_dict() == wanted


def test_workers_take_a_loss_of_ones_own(tables):
    pytest.importorskip("distributed")
    options = {"data": "draws.txt", "losses": [cb.Loss("own", lambda logprob: -np.exp(logprob / 2)), "quadratic"]}
    assert_same(
        cb.run(["true", "sharp"], workers=2, **options).to_dict(), cb.run(["true", "sharp"], **options).to_dict()
    )


def test_gates_and_reports(tables):
    found = cb.run(
        ["true", "sharp"], "draws.txt", fail_if_worse=0.01, fail_if_miscalibrated=True, report=iter(["r.json"])
    )
    assert [(check.name, check.model, check.passed) for check in found.gate.checks] == [
        ("fail-if-miscalibrated", "sharp", False),
        ("fail-if-worse", "sharp", False),
    ]
    assert not found.gate and json.loads(Path("r.json").read_text()) == found.to_dict()
    assert cb.run(["sharp", "true"], "draws.txt", fail_if_worse=0).gate.passed
    assert cb.run("true", "draws.txt").gate is None
    cb.Scores([-1, -2]).save("bare.parquet")
    unjudged = cb.run("bare.parquet", fail_if_miscalibrated=True).gate
    assert (unjudged.passed, unjudged.checks[0].passed) == (False, None)


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ([], {}, "no source"),
        (cb.Table(["a"], [1]), {"data": "draws.txt"}, "not a Table"),
        ("true", {"data": [1, 2]}, "data takes paths"),
        (["true", "sharp"], {"fail_if_worse": True}, "--fail-if-worse is True"),
        (["true", "sharp"], {"fail_if_worse": False}, "--fail-if-worse is False"),
        ({"true", "sharp"}, {"data": "draws.txt"}, "a set has no order"),
        (Path("name=true"), {"data": "draws.txt"}, "no file 'name=true'"),
        ("true", {"report": True}, "--report takes paths"),
        ("true", {"values": "nats"}, "choose from 'logprob'"),
        ("true", {"format": "xml"}, "choose from"),
        ("true", {"confidence": 95}, "--confidence is 95"),
        ("true", {"losses": []}, "no loss"),
        ("true", {"until_settled": True}, "needs --data"),
        ("true", {"temperature": 1}, "--temperature.*need --data"),
        ("true", {"data": "draws.txt", "window": 8}, "--window applies to none"),
        ("true", {"data": "draws.txt", "metrics": "kl"}, "give one with --reference"),
        ("true", {"metrics": "accurate"}, "unknown metric"),
        ("true", {"losses": "kl"}, "give it with --metric"),
        ("true", {"rank_by": "root"}, "add it with --loss"),
        ("true", {"rank_by": ["kl"]}, "give one name"),
        (["true", "sharp"], {"fail_if_worse": float("nan")}, "--fail-if-worse is nan"),
        ("true", {"data": "draws.txt", "report": "draws.txt"}, "would be lost"),
    ],
)
def test_bad_input(tables, sources, options, message):
    with pytest.raises(cb.CalibrantError, match=message):
        cb.run(sources, **options)


def tables_in_memory():
    gc.collect()
    return sum(type(item) is cb.Table for item in gc.get_objects())


def test_no_model_outlives_the_run(tables):
    before = tables_in_memory()
    cb.run(["true", "sharp"], "draws.txt")
    assert tables_in_memory() == before


def test_runs_in_threads_keep_their_own_models(tables, monkeypatch):
    loads, load = [], Source.load
    monkeypatch.setattr(Source, "load", lambda source: loads.append(source) or load(source))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: cb.run({"a": "true", "b": "true"}, "draws.txt", until_settled=True), range(2)))
    assert len(loads) == 4


def test_paths_start_at_home_and_numbers_may_be_numpys(tables, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    cb.run("~/true", "~/draws.txt", checkpoint="~/kept", report="~/r.json", buckets=np.int64(8))
    assert Path("r.json").exists() and Path("kept").is_dir() and not Path("~").exists()


@pytest.mark.filterwarnings("ignore:calibration raised")
@pytest.mark.parametrize("labels", [range(200), [*range(199), "<unk>"], np.arange(200) + 0.5])
def test_a_files_text_finds_a_tables_numbers_calibrated_or_not(cli, labels):
    model = cb.Table(labels, zipf(200))
    draws = model.sample(20_000, rng=0)
    Path("draws.txt").write_text("\n".join(map(str, draws)))
    model.save("table")
    cb.calibrate(model, draws).save("once")
    cli("calibrate", "once", "--data", "draws.txt", "-o", "twice")
    for name in ("table", "once", "twice"):
        found = only(cb.run(name, "draws.txt", format="lines"))
        assert found.losses["log"].raw.mean == pytest.approx(-cb.load(name).log_prob(draws).mean())


def test_a_calibrated_table_under_a_non_local_loss_over_shards(tables, scored):
    mended = cb.calibrate(cb.load("sharp"), table(zipf(200)).sample(20_000, rng=1))
    mended.save("mended")
    q, draws = np.exp(mended.log_prob(range(200))), np.loadtxt("draws.txt", int)
    for checkpoint in (None, "kept"):
        found = only(cb.run("mended", "draws.txt", losses="quadratic", checkpoint=checkpoint))
        assert found.losses["quadratic"].raw.mean == pytest.approx(0.5 - q[draws].mean() + q @ q / 2)
    assert len(scored) > 4


def test_a_checkpoint_serves_any_loss_that_its_shards_suffice_for(tables, scored):
    def again(losses):
        scored.clear()
        return cb.run("true", "draws.txt", losses=losses, checkpoint="kept").to_dict()

    again(["log", "quadratic"])
    for losses in ("root", ["quadratic", "linear"]):
        Path("kept/0/shard-000001.parquet").unlink()
        found = again(losses)
        assert len(scored) == 1
        assert_same(found, cb.run("true", "draws.txt", losses=losses).to_dict())
    with pytest.raises(cb.CalibrantError, match=r"losses was \['quadratic'\] and is now \['inverse-root'\]"):
        again("inverse-root")


def answer(number, failed):
    choice = {"logprobs": {"tokens": ["a", "b", "c"], "token_logprobs": [None, -1.0, -number / 10]}}
    response = None if failed else {"status_code": 200, "body": {"choices": [choice]}}
    return json.dumps({"custom_id": f"r{number}", "response": response}) + "\n"


@pytest.mark.parametrize("failed", [0, 17, 39])
@pytest.mark.parametrize("second", ["b.jsonl", "-"])
def test_a_request_that_fails_anywhere_is_left_out_of_every_run(cli, monkeypatch, failed, second):
    monkeypatch.setattr(batch_builder, "CHUNK_ROWS", 10)
    Path("a.jsonl").write_text("".join(answer(number, False) for number in range(40)))
    Path("b.jsonl").write_text(text := "".join(answer(number, number == failed) for number in range(40)))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    found = cb.run({"a": "a.jsonl", "b": second})
    assert [(model.documents, model.failed) for model in found.models.values()] == [(39, 0), (39, 1)]
    assert found.comparisons[0].difference.mean == 0


def test_a_plan_goes_by_the_reason_and_not_by_words_in_a_name(cli, rng):
    logits, targets, documents = corpus(rng)
    for name, scale in (("independent", 1), ("leads", 1.01)):
        cb.from_logits(logits * scale, targets, documents=documents, spectrum=False).save(name)
    (need,) = cli("plan", "independent", "leads", "--loss", "linear", "--json").json["comparisons"]
    assert need["documents"] is None and "has no spectrum" in need["note"]


@pytest.mark.parametrize("saved", [False, True])
def test_a_language_model_beside_an_ngram_is_refused_before_either_is_loaded(cli, tiny_models, rng, monkeypatch, saved):
    Path("text.txt").write_text("\n".join(texts := sentences(rng, 20)))
    cb.NGram.fit(texts).save("trigram")
    cb.calibrate(cb.hf.LanguageModel(tiny_models[0]), texts).save("mapped")
    monkeypatch.setattr(Source, "load", pytest.fail)
    with pytest.raises(cb.CalibrantError, match="cannot be paired"):
        cb.run(["mapped" if saved else f"hf:{tiny_models[0]}", "trigram"], "text.txt")


def test_a_setting_that_is_given_overrides_a_saved_one_even_at_its_usual_value(cli, tiny_models, rng):
    Path("text.txt").write_text("\n".join(texts := sentences(rng, 20)))
    fitted = {"temperature": 0.5, "dtype": "float64", "start_token": None}
    cb.calibrate(cb.hf.LanguageModel(tiny_models[0], **fitted), texts).save("mapped")
    assert fitted.items() <= only(cb.run("mapped", "text.txt")).settings.items()
    flags = "--temperature 1 --dtype float32 --start-token auto --json"
    settings = cli("evaluate", "mapped", "--data", "text.txt", *flags.split()).json["models"]["mapped"]["settings"]
    assert {"temperature": 1, "dtype": "float32", "start_token": 256}.items() <= settings.items()
    for none in (None, "none"):
        assert only(cb.run(f"hf:{tiny_models[0]}", "text.txt", start_token=none)).settings["start_token"] is None
