"""Adapters, revisions, devices and globs of checkpoints."""

import json
import shutil
from pathlib import Path

import pytest
from worlds import sentences, write_rows

torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))

import tiny

import calibrant as cb
from calibrant.hf import LanguageModel

ROWS = [{"messages": tiny.chat(f"Book {n} seats.", f"Aye! {n} berths are yours.", "Thanks.", "Aye.")} for n in range(8)]


def trained(base, config, steps=5, words=None):
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if words is not None:
        network.resize_token_embeddings(len(words), pad_to_multiple_of=16, mean_resizing=False)
    words, network = words or transformers.AutoTokenizer.from_pretrained(base), peft.get_peft_model(network, config)
    optimiser = torch.optim.Adam([weight for weight in network.parameters() if weight.requires_grad], 1e-2)
    for row in ROWS[:steps]:
        ids = words.apply_chat_template(row["messages"], return_tensors="pt")["input_ids"]
        network(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss.backward()
        optimiser.step(), optimiser.zero_grad()
    return network.eval(), words


def check(folder, base, network, words):
    tuned = cb.score(LanguageModel(folder), ROWS)
    assert tuned.logprob == pytest.approx(tiny.replies_plainly(network, words, ROWS), abs=1e-4)
    assert cb.evaluate({"base": cb.score(LanguageModel(base), ROWS), "tuned": tuned}).comparisons[0].winner == "tuned"


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", r=4),
        peft.LoraConfig(r=4, use_dora=True, modules_to_save=["lm_head"]),
        peft.IA3Config(task_type="CAUSAL_LM"),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
)
def test_an_adapters_folder_takes_its_bases_tokenizer(chat_models, tmp_path, config):
    network, words = trained(chat_models[0], config)
    network.save_pretrained(tmp_path)
    check(tmp_path, chat_models[0], network, words)


def test_an_adapter_keeps_its_own_template_without_a_tokenizer(chat_models, tmp_path):
    network, _ = trained(chat_models[0], peft.LoraConfig(task_type="CAUSAL_LM", r=4))
    network.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(template := "Ahoy. " + tiny.TURNS)
    wanted = tiny.replies_plainly(network, tiny.tokenizer(template), ROWS)
    assert cb.score(LanguageModel(tmp_path), ROWS).logprob == pytest.approx(wanted, abs=1e-4)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_with_tokens_of_its_own(chat_models, tmp_path):
    (words := tiny.tokenizer()).add_tokens(["Aye"])
    network, _ = trained(chat_models[0], peft.LoraConfig(task_type="CAUSAL_LM", r=4), words=words)
    network.save_pretrained(tmp_path), words.save_pretrained(tmp_path)
    found = cb.score(LanguageModel(tmp_path), ROWS)
    assert found.logprob == pytest.approx(tiny.replies_plainly(network, words, ROWS), abs=1e-4)


@pytest.mark.slow
def test_a_lora_of_a_real_model(tmp_path):
    base = tiny.on_the_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    network, words = trained(base, peft.LoraConfig(task_type="CAUSAL_LM", r=4), steps=3)
    network.save_pretrained(tmp_path)
    check(tmp_path, base, network, words)


def test_an_adapter_whose_base_is_gone_or_is_another(chat_models, tmp_path):
    trained(chat_models[0], peft.LoraConfig(task_type="CAUSAL_LM"), steps=0)[0].save_pretrained(tmp_path / "adapter")
    (
        tiny.llama(num_hidden_layers=3).save_pretrained(tmp_path / "deeper"),
        tiny.tokenizer().save_pretrained(tmp_path / "deeper"),
    )
    config = tmp_path / "adapter/adapter_config.json"
    for base, message in (("gone", "which is the base of"), ("deeper", "do not fit the layers")):
        config.write_text(
            json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": str(tmp_path / base)})
        )
        with pytest.raises(cb.CalibrantError, match=message):
            LanguageModel(tmp_path / "adapter")


@pytest.fixture
def hub(chat_models, tmp_path, monkeypatch):
    """A cache of the hub that is used offline: a model with two branches, and an adapter for the older."""
    trained(chat_models[0], peft.LoraConfig(task_type="CAUSAL_LM"))[0].save_pretrained(adapter := tmp_path / "adapter")
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(
        json.dumps(config | {"base_model_name_or_path": "us/model", "revision": "old"})
    )
    for commit, (name, branch, folder) in enumerate(
        [("model", "old", chat_models[0]), ("model", "main", chat_models[1]), ("lora", "main", adapter)]
    ):
        home = tmp_path / f"hub/models--us--{name}"
        shutil.copytree(folder, home / "snapshots" / (str(commit) * 40))
        (home / "refs").mkdir(exist_ok=True), (home / "refs" / branch).write_text(str(commit) * 40)
    shutil.copytree(adapter, tmp_path / "local")
    (tmp_path / "local/adapter_config.json").write_text(json.dumps(config))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def test_revisions_and_adapters_by_id(cli, chat_models, hub):
    write_rows("chat.jsonl", ROWS)
    assert "the cache does not say" in cli("evaluate", "hf:us/lora", "--data", "chat.jsonl", status=2).err
    (absent := Path("hub/models--us--lora/.no_exist", "2" * 40)).mkdir(parents=True)
    (absent / "tokenizer_config.json").touch(), (absent / "tokenizer.json").touch()
    sources = [
        "hf:us/model,revision=old",
        "hf:us/model",
        "hf:us/lora",
        *(f"hf:{name}" for name in (*chat_models, "local")),
    ]
    found = list(cli("evaluate", *sources, "--data", "chat.jsonl", "--loss", "log", "--json").json["models"].values())
    means = [model["losses"]["log"]["raw"]["mean"] for model in found]
    assert means[:3] == means[3:] and len(set(means)) == 3 and found[0]["settings"]["revision"] == "old"
    cli("calibrate", sources[0], "--data", "chat.jsonl", "-o", "mended")
    assert cb.load("mended").settings()["weights"] == found[0]["settings"]["weights"]
    assert "at 'new'" in cli("evaluate", "hf:us/model,revision=new", "--data", "chat.jsonl", status=2).err
    assert "has no revisions" in cli("evaluate", "hf:local,revision=old", "--data", "chat.jsonl", status=2).err


def test_device_auto_also_where_it_must_split_the_model(chat_models, monkeypatch):
    wanted = cb.score(LanguageModel(chat_models[0]), ROWS).logprob
    assert cb.score(LanguageModel(chat_models[0], device="auto"), ROWS).logprob == pytest.approx(wanted)
    monkeypatch.setattr("transformers.integrations.accelerate.get_max_memory", lambda *_: {"cpu": 140_000})
    split = LanguageModel(chat_models[0], device="auto")
    assert set(split.backend.network.hf_device_map.values()) == {"cpu", "disk"}
    assert cb.score(split, ROWS).logprob == pytest.approx(wanted, abs=1e-5)


def test_a_glob_is_one_model_for_each_folder_in_natural_order(cli, chat_models, rng):
    Path("d.txt").write_text("\n".join(sentences(rng, 10)))
    for step in (100, 9, 20):
        shutil.copytree(chat_models[step == 20], f"runs/checkpoint-{step}")
    Path("runs/checkpoint-notes.txt").touch()

    def models(source):
        return cli("evaluate", source, "--data", "d.txt", "--loss", "log", "--json").json["models"]

    found = models("hf:runs/checkpoint-*")
    assert list(found) == [f"runs/checkpoint-{step}" for step in (9, 20, 100)]
    first, second, third = (model["perplexity"] for model in found.values())
    assert first == third != second
    named = models("run=hf:runs/checkpoint-?0,window=8")
    assert list(named) == ["run/checkpoint-20"] and named["run/checkpoint-20"]["settings"]["window"] == 8
    assert "no folder matches" in cli("evaluate", "hf:runs/step-*", "--data", "d.txt", status=2).err
    assert "matches 3 models" in cli("score", "hf:runs/*", "--data", "d.txt", "-o", "s.parquet", status=2).err
    assert "does not apply" in cli("evaluate", "hf:runs/*,threads=2", "--data", "d.txt", status=2).err
