"""References on the command line."""

import gc
import re
import subprocess
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
from scipy.special import rel_entr
from worlds import Lookup, assert_same, lookup, sentences, write_rows

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import tiny

import calibrant as cb
from calibrant._backends.loading import StoredModel
from calibrant._backends.transformers import TransformersBackend

SKETCH = ("--sketch", 64)


@pytest.fixture
def models(chat_models, cli, rng):
    """The reference, and two candidates of which the second is nearer to it."""
    write_rows("d.jsonl", [{"text": text} for text in sentences(rng, 60)])
    base, tuned = (f"hf:{folder}" for folder in chat_models)
    return f"ref={base}", f"far={tuned}", f"near={base},temperature=1.02"


def test_it_is_the_kl_of_a_plain_loop(cli, models, chat_models, rng):
    rows, words = tiny.conversations(rng, 6), tiny.tokenizer()
    networks, each = [transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in chat_models], []
    for messages in (row["messages"] for row in rows):
        for at in range(1, len(messages), 2):
            first = len(words.apply_chat_template(messages[:at], add_generation_prompt=True)["input_ids"])
            ids = torch.tensor([words.apply_chat_template(messages[: at + 1])["input_ids"]])
            p, q = (own(ids).logits[0, first - 1 : -2].detach().double().softmax(-1).numpy() for own in networks)
            each += rel_entr(p, q).sum(axis=1).tolist()
    command = "evaluate", models[1], "--data", write_rows("chat.jsonl", rows), "--reference", models[0], "--json"
    for sketch, near in (("all", 1e-4), (1000, 1e-4), (100, 0.05)):
        found = cli(*command, "--sketch", sketch).json["models"]["far"]["reference"]
        assert found["name"] == "ref" and found["kl"]["mean"] == pytest.approx(np.mean(each), rel=near)
        assert (found["method"] == "exact") == (sketch != 100)


@pytest.mark.parametrize("how", [SKETCH, ("--sketch", "all"), (*SKETCH, "--protocol", "joined", "--window", 32)])
def test_live_saved_and_sharded_runs_agree(cli, models, monkeypatch, how):
    (reference, *candidates), data = models, ("--data", "d.jsonl", *how)
    wanted = cli("evaluate", *candidates, *data, "--reference", reference, "--json").json
    assert (wanted["comparisons"][0]["loss"], wanted["comparisons"][0]["winner"]) == ("kl", "near")
    plain = cli("evaluate", *candidates, *data[:2], *how[2:], "--json").json
    bare = {name: model | {"reference": None} for name, model in wanted["models"].items()}
    assert_same(wanted | {"models": bare, "comparisons": wanted["comparisons"][1:], "ranking": plain["ranking"]}, plain)

    (
        monkeypatch.setattr("calibrant._text.model.SHARD_CHARACTERS", 700),
        monkeypatch.setattr("calibrant._jobs.scoring.jobs.REFERENCE_ENTRIES", 30_000),
    )
    cli("score", reference, *data, "--keep-distribution", "-o", "ref.parquet")
    monkeypatch.setattr("calibrant._text.model.SHARD_CHARACTERS", 1100)
    cli("score", candidates[0], *data, "--reference", "ref.parquet", "-o", "far.parquet", "--batch-size", 1)
    cli("score", candidates[1], *data, "--reference", reference, "-o", "near.parquet")
    assert not list(Path().glob("*.parts"))
    monkeypatch.setattr(StoredModel, "load", pytest.fail)
    for more in ((), ("--reference", "ref.parquet")):
        found = cli("evaluate", "far.parquet", "near.parquet", "--json", *more).json
        assert_same(found["comparisons"], wanted["comparisons"], 1e-3)
        for name, model in found["models"].items():
            own, theirs = ({**side["reference"], "calibration": None} for side in (model, wanted["models"][name]))
            for side in (own, theirs):  # positions with the same context tie
                side["divergences"] = [item["kl"] for item in side["divergences"]]
            assert_same(own, theirs, 1e-2)
    beside = cli("evaluate", "ref.parquet", "far.parquet", "near.parquet", "--details")
    assert re.search(r"\n kl +far - near +near ", beside.out)


def test_only_one_model_is_in_memory(cli, models, monkeypatch):
    load, loaded = StoredModel.load, []

    def watched(stored):
        gc.collect()
        assert not any(network() for network in loaded)
        loaded.append(weakref.ref(network := load(stored)))
        return network

    monkeypatch.setattr(StoredModel, "load", watched)
    cli("evaluate", *models[1:], "--data", "d.jsonl", "--reference", models[0])
    assert len(loaded) == 3


@pytest.mark.parametrize("protocol", [(), ("--protocol", "joined", "--window", 16)])
def test_until_settled_goes_by_kl(cli, models, rng, protocol):
    write_rows("d.jsonl", [{"text": text} for text in ["", *sentences(rng, 200)]])
    (reference, *candidates), data = models, ("--data", "d.jsonl", "--sketch", "all", *protocol)
    cli("score", reference, *data, "--keep-distribution", "-o", "ref.parquet")
    live, saved = (
        cli("evaluate", *candidates, *data, "--reference", own, "--until-settled", "--json").json
        for own in (reference, "ref.parquet")
    )
    assert_same(live["comparisons"], saved["comparisons"], 1e-4)
    assert live["warnings"][0].startswith("Settled under kl") and live["models"]["far"]["documents"] < 40


def test_text_lost_from_all_the_data_is_not_given_as_a_share_of_the_part_that_was_scored(cli):
    words = f"hf:{Path(__file__).parents[1] / 'fixtures/release-68b900e/tiny'}"
    write_rows("d.jsonl", [{"text": f"kakanomenon unheard{'x' * row}"} for row in range(200)])
    candidates = (f"a={words},temperature=0.8", f"b={words},temperature=2")
    result = cli("evaluate", *candidates, "--data", "d.jsonl", "--reference", words, "--until-settled", "--json").json
    (warning,) = [text for text in result["warnings"] if "tokenizer loses" in text]
    assert result["settings"]["stopping"]["rows_scored"] < 200 and "%" not in warning


def test_what_does_not_fit_is_refused_before_any_scoring(cli, models, chat_models, tiny_models, monkeypatch):
    (reference, far, near), data = models, ("--data", "d.jsonl")
    (
        cli("score", reference, *data, "--keep-distribution", "-o", "ref.parquet"),
        cli("score", far, *data, "-o", "s.parquet"),
    )
    cli("score", far, *data, "--reference", "ref.parquet", "-o", "a.parquet")
    cli("score", far, *data, "--reference", near, "-o", "b.parquet")
    Path("other.txt").write_text("other"), Path("t.csv").write_text("word,count\nother,1\n")
    Path("cut.parquet").write_bytes(Path("ref.parquet").read_bytes()[:-500])
    tiny.llama().save_pretrained("extended"), (words := tiny.tokenizer()).add_tokens(["unheard"])
    words.save_pretrained("extended")
    monkeypatch.setattr(StoredModel, "load", pytest.fail)
    for arguments, message in {
        (far, f"hf:{tiny_models[0]}", *data, "--reference", reference): "different tokenizers",
        ("hf:extended", *data, "--reference", "ref.parquet"): "different tokenizers",
        (far, "--data", "other.txt", "--reference", "ref.parquet"): "not over the same data",
        (
            far,
            *data,
            "--reference",
            "ref.parquet",
            "--protocol",
            "joined",
        ): "differ in --protocol (joined and documents)",
        (far, f"{near},window=4", *data, "--reference", reference): "differ in --window",
        (far, *data, "--reference", "ref.parquet", "--sketch", "all"): "a sketch of 272",
        (far, *data, "--reference", "s.parquet"): "--keep-distribution",
        (far, *data, "--reference", "cut.parquet"): "damaged",
        (far, *data, "--reference", "t.csv"): "no reference for a language model",
        (far, *data, "--reference", reference, "--first-tokens", 2): "leave out --first-tokens",
        ("t.csv", *data, "--reference", "ref.parquet"): "give a table as its reference",
        ("a.parquet", *data, "--reference", "ref.parquet"): "evaluate it without --data",
        (far, *data, "--reference", "gone.parquet"): "there is no file",
        (far, *data, "--reference", reference, "--sketch", "some"): "sketch is 'some'",
        (far, *data, "--sketch", 50): "give one with --reference",
        (far, *data, "--max-kl", 1): "give one with --reference",
        ("a.parquet", "b.parquet"): "different references",
        ("s.parquet", "--reference", "ref.parquet"): "was not scored against",
        ("b.parquet", "--reference", "ref.parquet"): "was not scored against",
    }.items():
        (line,) = cli("evaluate", *arguments, status=2).err.splitlines()
        assert message in line
    assert "also an input" in cli("score", far, *data, "--reference", "ref.parquet", "-o", "ref.parquet", status=2).err
    assert "as it stands" in cli("score", "t.csv", *data, "--keep-distribution", "-o", "x", status=2).err


def test_a_padded_vocabulary_with_a_padding_token(cli, models, chat_models):
    (words := tiny.tokenizer()).add_special_tokens({"pad_token": "[PAD]"})
    (network := tiny.llama()).resize_token_embeddings(len(words), pad_to_multiple_of=64)
    network.save_pretrained("padded"), words.save_pretrained("padded")
    with pytest.raises(cb.CalibrantError, match="too likely to be padding"):
        cb.run(f"hf:{chat_models[0]}", "d.jsonl", reference="hf:padded", sketch="all")
    wider = cb.run({"m": "hf:padded"}, "d.jsonl", reference=models[0], sketch="all")
    found = wider.models["m"].reference
    assert found.kl.mean == pytest.approx(-np.log1p(-found.total_variation.mean), rel=0.02) and found.kl.mean > 0.01


def test_an_encoder_decoders_prompt_is_part_of_its_context():
    windows = [cb._text.windows.Window(*np.array([[0], [0], [5]]), 0, np.array(prompt)) for prompt in ([1, 2], [2, 1])]
    assert windows[0].contexts() != windows[1].contexts()


@pytest.mark.slow
def test_workers_and_a_kill_change_nothing(cli, models, rng):
    pytest.importorskip("distributed")
    write_rows("chat.jsonl", tiny.conversations(rng, 350))
    command = ["evaluate", *models[1:], "--data", "chat.jsonl", "--reference", models[0], "--sketch", "64", "--json"]
    wanted = cli(*command).json
    assert_same(cli(*command, "--workers", 2).json, wanted)
    assert_same(*(cli(*command, "--until-settled", *more).json for more in ((), ("--workers", 2))))
    with subprocess.Popen([sys.executable, "-m", "calibrant", *command, "--checkpoint", "kept"]) as process:
        while process.poll() is None and not Path("kept/0/shard-000001.parquet").exists():
            time.sleep(0.01)
        process.kill()
    assert list(Path("kept/reference").glob("shard*")) and not list(Path("kept/1").glob("shard*"))
    assert "seed was 0" in cli(*command, "--checkpoint", "kept", "--seed", 1, status=2).err
    assert "reference was" in cli(*command[:5], "--checkpoint", "kept", status=2).err
    assert_same(cli(*command, "--checkpoint", "kept").json, wanted)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--checkpoint kept",
        "--until-settled",
        "--protocol joined --window 32",
        "--protocol llama.cpp --window 32 --until-settled",
    ],
)
def test_each_model_tokenises_the_data_once(cli, chat_models, rng, monkeypatch, flags):
    texts = [f"{text} number {number}." for number, text in enumerate(sentences(rng, 60))]
    write_rows("data.jsonl", [{"text": text} for text in texts])
    base, tuned = (f"hf:{folder}" for folder in chat_models)
    encoded, encode = [], TransformersBackend.encode
    monkeypatch.setattr(
        TransformersBackend, "encode", lambda backend, rows: encoded.extend(rows) or encode(backend, rows)
    )
    monkeypatch.setattr("calibrant._text.model.SHARD_CHARACTERS", 700)
    for _ in range(2 if "checkpoint" in flags else 1):  # the second run finds every shard finished
        encoded.clear()
        cli(
            "evaluate",
            f"a={tuned}",
            f"b={base},temperature=2",
            "--reference",
            base,
            "--data",
            "data.jsonl",
            *flags.split(),
        )
        assert ["".join(encoded).count(text) for text in texts] == [3] * len(texts)


def test_in_python_too_each_model_tokenises_the_data_once(rng, monkeypatch):
    texts, encoded, encode = sentences(rng, 30), [], Lookup.encode
    monkeypatch.setattr(Lookup, "encode", lambda backend, rows: encoded.extend(rows) or encode(backend, rows))
    cb.score(lookup(rng.normal(size=(128, 128))), texts, reference=lookup(rng.normal(size=(128, 128))))
    assert sorted(encoded) == sorted(texts * 2)
