"""The protocols that join the texts."""

import json
import textwrap
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st
from worlds import assert_same, backend, columns, only, sentences, write_rows

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import tiny
from tokenizers import processors

import calibrant as cb
from calibrant.hf import LanguageModel

NETWORK, WORDS = tiny.llama(), tiny.tokenizer()
TEXTS = ["an eel 🦆", "", "tall reeds\n", "so it is near the sea"]


@given(st.integers(2, 50), st.integers(1, 50))
def test_joined_is_the_guides_loop(window, stride):
    stride = min(window, stride)
    scores = cb.score(LanguageModel(NETWORK, WORDS, protocol="joined", window=window, stride=stride), TEXTS)
    assert scores.logprob == pytest.approx(tiny.joined_plainly(NETWORK, WORDS, TEXTS, window, stride), abs=1e-4)
    assert len(scores) + sum(only(cb.evaluate(scores)).source.left_out.values()) == len(
        WORDS("\n\n".join(TEXTS)).input_ids
    )


@pytest.mark.parametrize("window", [8, 9])
@pytest.mark.parametrize("adds", [False, True])
def test_llama_cpp_scores_the_second_half_of_whole_windows(window, adds):
    words = tiny.tokenizer()
    if adds:
        words.bos_token = "<|im_start|>"
        words.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<|im_start|> $A", None, [("<|im_start|>", 1)]
        )
    ids, wanted = words("\n".join(TEXTS)).input_ids, []
    for at in range(0, len(ids) - window + 1, window):
        wanted += tiny.plainly(NETWORK, [1 if adds else ids[at], *ids[at + 1 : at + window]], window // 2 + 1)
    scores = cb.score(LanguageModel(NETWORK, words, protocol="llama.cpp", window=window), TEXTS)
    assert len(wanted) > 5 and scores.logprob == pytest.approx(wanted, abs=1e-4)


def test_intervals_go_by_document_if_there_are_enough(rng):
    model, texts = LanguageModel(NETWORK, WORDS, protocol="joined", window=32), sentences(rng, 30)
    scores = cb.score(model, texts)
    own = columns(scores)
    assert ["".join(own.text[own.documents == at]) for at in (1, 29)] == [texts[1] + "\n\n", texts[29]]
    assert only(cb.evaluate(scores)).settings["clusters"] == "documents"
    for few in (
        cb.score(model, texts[:19]),
        cb.score(model, texts, documents=[0] * 30),
        cb.score(model, [" ".join(texts * 5), *texts]),
    ):
        result = cb.evaluate(few)
        windows = 1 + -(-(len(few) - 31) // 16)
        assert only(result).documents == -(-windows // max(windows // 30, 1))
        assert "windows stand for them" in result.warnings[0]


def test_neighbouring_windows_that_share_a_subject_are_not_independent(rng):
    def covers():
        windows = np.repeat(np.arange(600), 4)
        losses = 3 + np.repeat(rng.uniform(-1, 1, 60), 40) + rng.uniform(-1, 1, len(windows))
        scores = cb.Scores(-losses, documents=[f"window {at + 1}" for at in windows])
        loss = only(cb.evaluate(scores.with_origin(settings={"clusters": "windows"}), losses="log")).losses["log"].raw
        return loss.low < 3 < loss.high

    assert sum(covers() for _ in range(100)) >= 90


def test_results_name_their_protocol_and_are_not_paired_across(cli, chat_models, rng):
    Path("d.txt").write_text("\n".join(texts := sentences(rng, 60)))
    for protocol in ("documents", "joined", "llama.cpp"):
        flags = ["--data", "d.txt", "--protocol", protocol, "--window", 32]
        cli("score", f"hf:{chat_models[0]}", *flags, "-o", f"{protocol}.parquet")
        found = cli("evaluate", f"m={protocol}.parquet", "--json", "--report", "r.md")
        assert found.json["models"]["m"]["settings"]["protocol"] == protocol
        assert f"{protocol} protocol" in found.err and f"{protocol} protocol" in Path("r.md").read_text()
        in_python = cb.score(LanguageModel(chat_models[0], protocol=protocol, window=32), texts)
        assert_same(found.json, cb.evaluate({"m": in_python}).to_dict())
    for other in ("documents", "llama.cpp"):
        assert "cannot be paired" in cli("evaluate", "joined.parquet", f"{other}.parquet", status=2).err


def test_only_scores_of_the_same_text_are_compared(rng):
    texts, coarse = sentences(rng, 200), tiny.tokenizer(size=300)

    def first_pair(protocol, words, window=32, others=texts):
        a = cb.score(LanguageModel(NETWORK, WORDS, protocol=protocol, window=32), texts)
        b = cb.score(LanguageModel(NETWORK, words, protocol=protocol, window=window), others)
        return cb.evaluate({"a": a, "b": b}).comparisons[0]

    assert first_pair("joined", WORDS, 64).loss == "log" and first_pair("joined", WORDS, 64).reason is None
    assert first_pair("joined", coarse).loss == "bits-per-byte"
    for pair in (first_pair("llama.cpp", coarse), first_pair("llama.cpp", WORDS, 64)):
        assert pair.difference is None and "different parts of the text" in pair.reason
    with pytest.raises(cb.CalibrantError, match="their texts differ"):
        first_pair("joined", WORDS, others=texts[1:])


@pytest.mark.parametrize("protocol", ["joined", "llama.cpp"])
def test_shards_checkpoints_maps_and_early_stopping(cli, chat_models, rng, monkeypatch, protocol):
    Path("d.txt").write_text("\n".join(sentences(rng, 300)))
    models = [f"a=hf:{chat_models[0]}", f"b=hf:{chat_models[0]},temperature=0.5"]
    flags = ["--data", "d.txt", "--protocol", protocol, "--window", 32, "--json"]
    whole = cli("evaluate", *models, *flags).json
    monkeypatch.setattr("calibrant._text.model.SHARD_CHARACTERS", 2000)
    cli("evaluate", *models, *flags, "--checkpoint", "kept")
    Path("kept/0/shard-000000.parquet").unlink(), Path("kept/1/shard-000002.parquet").unlink()
    again = cli("evaluate", *models, *flags, "--checkpoint", "kept").json
    assert_same(again, whole, 1e-4)
    assert again["models"]["b"]["source"] == whole["models"]["b"]["source"]
    assert "protocol was" in cli("evaluate", *models, "--data", "d.txt", "--checkpoint", "kept", status=2).err
    early = cli("evaluate", *models, *flags, "--until-settled").json
    assert early["comparisons"][0]["winner"] == "a" and early["models"]["a"]["documents"] == 30
    cli("calibrate", models[0], *flags, "-o", "mended")
    assert cli("evaluate", models[0], "mended", *flags).json["comparisons"][0]["winner"] == "mended"
    assert "cannot be paired" in cli("evaluate", models[0], "mended", "--data", "d.txt", status=2).err
    cli("evaluate", models[0], "mended", "--data", "d.txt", "--protocol", "documents")


def test_llama_cpp_reads_a_text_file_with_its_blank_lines(cli, chat_models, rng):
    text = "\n" + "\n \n\n".join(sentences(rng, 30)) + "\n"
    Path("d.txt").write_bytes(b"\xef\xbb\xbf" + (text + "\n").replace("\n", "\r\n").encode())
    cli(
        "score", f"hf:{chat_models[0]}", "--data", "d.txt", "--protocol", "llama.cpp", "--window", 16, "-o", "s.parquet"
    )
    wanted = cb.score(LanguageModel(chat_models[0], protocol="llama.cpp", window=16), [text])
    assert_same(cb.evaluate(cb.load("s.parquet")).to_dict(), cb.evaluate(wanted).to_dict())


def test_running_text_in_lines_gets_a_hint(cli, chat_models, rng):
    lines = [text.capitalize() + "." for text in sentences(rng, 60)]

    def hinted(name, *flags):
        return "cut into lines" in cli("evaluate", f"hf:{chat_models[0]}", "--data", name, *flags, "--details").err

    for text, wanted in (
        ("\n".join(lines), False),
        ("\n\n".join(lines), True),
        ("\n".join([" = One = ", *lines[:30], " = Two = ", *lines[30:]]), True),
    ):
        Path("d.txt").write_text(text)
        assert hinted("d.txt") == wanted
    Path("d.txt").write_text(textwrap.fill(" ".join(lines)))
    assert "--protocol joined" in cli("evaluate", f"hf:{chat_models[0]}", "--data", "d.txt", status=2).err
    assert not hinted("d.txt", "--protocol", "joined") and hinted("d.txt", "--protocol", "documents")
    assert hinted(write_rows("d.jsonl", [{"text": text} for line in lines for text in (line + "\n", "")]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": "gptq"}, "choose from"),
        ({"protocol": "joined", "start_token": 0}, "no start token"),
        ({"protocol": "joined", "window": 1}, "at least 2"),
        ({"protocol": "llama.cpp", "stride": 8}, "do not overlap"),
        ({"protocol": "llama.cpp"}, "too few for a window of 512"),
    ],
)
def test_what_a_protocol_cannot_do(options, message):
    with pytest.raises(cb.CalibrantError, match=message):
        cb.score(LanguageModel(NETWORK, WORDS, **options), TEXTS)


@pytest.mark.slow
@pytest.mark.parametrize("stride", [100, 128, 256])
def test_joined_on_a_real_model(data, stride):
    texts = [json.loads(line)["text"] for line in (data / "wikitext2-sample.jsonl").read_text().splitlines()[:6]]
    model = LanguageModel(tiny.on_the_hub("distilbert/distilgpt2"), protocol="joined", window=256, stride=stride)
    wanted = tiny.joined_plainly(backend(model).network, backend(model).tokenizer, texts, 256, stride)
    assert cb.score(model, texts).logprob == pytest.approx(wanted, abs=1e-4)
