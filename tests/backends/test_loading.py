"""Running a model as its makers do, and knowing when it has changed."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from worlds import only, sentences, write_rows

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import tiny
from safetensors.torch import load_file, save_file

import calibrant as cb
from calibrant.hf import LanguageModel


@pytest.fixture
def folder(chat_models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(chat_models[0], "m"))


def test_text_does_not_begin_with_the_token_that_opens_a_turn_and_old_scores_that_did_win_nothing(rng):
    (words := tiny.tokenizer()).bos_token = "<|im_start|>"
    texts = sentences(rng, 30)
    new, named = (cb.score(LanguageModel(tiny.llama(), words, start_token=start), texts) for start in ("auto", 1))
    assert only(cb.evaluate(new)).settings["start_token"] == 0
    settings = {key: value for key, value in named.origin.settings.items() if key != "configuration"}
    old = named.with_totals(origin=replace(named.origin, settings=settings))
    assert cb.evaluate({"new": new, "named": named}).comparisons[0].difference is not None
    pair = cb.evaluate({"new": new, "old": old}).comparisons[0]
    assert pair.difference is None and "another start token" in pair.reason


def test_weights_that_would_go_unused_are_refused(folder):
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.0.mlp.up_proj.weight_scale"] = torch.ones(1)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(cb.CalibrantError, match="weight_scale that transformers would not use"):
        cb.score(LanguageModel(folder), ["an eel"])


def test_a_whole_model_beside_an_adapter_is_refused(folder):
    pytest.importorskip("peft").LoraConfig(target_modules=["q_proj"]).save_pretrained(folder)
    with pytest.raises(cb.CalibrantError, match="both a whole model and an adapter"):
        LanguageModel(folder)


def test_a_checkpoint_does_not_outlast_a_change_of_configuration(folder, rng):
    data = write_rows("d.jsonl", [{"text": text} for text in sentences(rng, 5)])
    cb.run("hf:m", data, checkpoint="kept")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    with pytest.raises(cb.CalibrantError, match="configuration"):
        cb.run("hf:m", data, checkpoint="kept")


def test_loading_forbids_conversion_and_reads_a_processors_template(folder, monkeypatch):
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TURNS}))
    load, seen = transformers.AutoModelForCausalLM.from_pretrained, []

    def watch(*arguments, **keywords):
        seen.append(os.environ.get("DISABLE_SAFETENSORS_CONVERSION"))
        return load(*arguments, **keywords)

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", watch)
    assert len(cb.score(LanguageModel(folder), [{"messages": tiny.chat("a", "b")}])) == 2
    assert seen == ["1"] and "DISABLE_SAFETENSORS_CONVERSION" not in os.environ


def test_a_masked_model_is_told_that_it_is_not_causal():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    with pytest.raises(cb.CalibrantError, match="give a causal model"):
        LanguageModel(transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=400, **sizes)), tiny.tokenizer())


@pytest.mark.parametrize("kind", ["hf", "gguf"])
def test_threads_may_share_a_model(chat_models, request, rng, kind):
    source = chat_models[0] if kind == "hf" else request.getfixturevalue("tiny_ggufs")[0]
    model, batches = getattr(cb, kind).LanguageModel(source), [sentences(rng, 4) for _ in range(12)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda texts: cb.score(model, texts).logprob.tolist(), batches))
    assert found == [cb.score(model, texts).logprob.tolist() for texts in batches]
