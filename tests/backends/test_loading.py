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
from calibrant._backends.loading import StoredModel
from calibrant._base.options import ModelOptions
from calibrant._text.backend import get_lock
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


def test_a_fit_that_fails_lets_go_of_the_model(rng):
    (network := tiny.llama()).lm_head.weight.data[5] = torch.nan
    model = LanguageModel(network, tiny.tokenizer())
    with pytest.raises(cb.CalibrantError) as kept:
        cb.calibrate(model, sentences(rng, 20))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_lock(network).acquire, blocking=False).result(), kept
    assert torch.is_grad_enabled()


def test_mistrals_wrong_pattern_is_mended_also_for_an_adapter(tmp_path):
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers

    peft = pytest.importorskip("peft")
    core = Tokenizer(
        models.WordLevel({str(n): n for n in range(100_001)}, "0")
    )  # transformers looks only at large ones
    steps = pre_tokenizers.Split(Regex(r"\S+"), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    words.save_pretrained(base), words.save_pretrained(adapter)
    (base / "config.json").write_text(json.dumps({"model_type": "mistral", "transformers_version": "4.50.0"}))
    peft.LoraConfig(base_model_name_or_path=str(base)).save_pretrained(adapter)
    for folder in (base, adapter):
        split = StoredModel.find(
            str(folder), None, ModelOptions()
        ).tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str
        assert [piece for piece, _ in split("iPhone12")] == ["i", "Phone", "1", "2"]
