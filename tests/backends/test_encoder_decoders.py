from pathlib import Path

import pytest
from worlds import backend, columns, only, sentences, write_rows

torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))

import tiny
from tokenizers import processors

import calibrant as cb
from calibrant.hf import LanguageModel

IDS = {"vocab_size": tiny.SIZE, "pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 0}
LAYERS = {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
}
CONFIGS = {
    "t5": transformers.T5Config(**IDS, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2),
    "bart": transformers.BartConfig(**IDS, **LAYERS, d_model=16, init_std=0.3),
    "mbart": transformers.MBartConfig(**IDS, **LAYERS, d_model=16, init_std=0.3),
}


def built(kind):
    torch.manual_seed(0)
    words, begins = tiny.tokenizer(None), "" if kind == "t5" else "<|im_start|> "
    words.backend_tokenizer.post_processor = processors.TemplateProcessing(
        begins + "$A <|im_end|>", None, [("<|im_start|>", 1), ("<|im_end|>", 2)]
    )
    return transformers.AutoModelForSeq2SeqLM.from_config(CONFIGS[kind]).eval(), words


def pairs(rng, count):
    return [dict(zip(("prompt", "completion"), sentences(rng, 2), strict=True)) for _ in range(count)]


@torch.no_grad()
def plainly(network, words, rows, window=None):
    found = []
    for row in rows:
        given = words(row["prompt"], text_target=row["completion"], return_tensors="pt")
        logits = network(input_ids=given.input_ids[:, -(window or 0) :], labels=given.labels).logits
        found += logits[0].double().log_softmax(-1).gather(1, given.labels.T)[:, 0].tolist()
    return found


@pytest.mark.parametrize("kind", CONFIGS)
def test_completions_and_their_end_tokens_match_the_training_loss(kind, rng, tmp_path):
    (network, words), rows = built(kind), [*pairs(rng, 12), {"prompt": "a", "completion": ""}]
    network.save_pretrained(tmp_path), words.save_pretrained(tmp_path)
    scores = cb.score(LanguageModel(tmp_path, batch_size=5), rows)
    assert scores.logprob == pytest.approx(plainly(network, words, rows), abs=1e-4)
    assert columns(scores).nbytes.sum() == sum(len(row["completion"]) for row in rows)
    assert only(cb.evaluate(scores)).calibration is not None


def test_a_long_prompt_keeps_its_end_and_that_is_said(rng):
    (network, words), rows = built("t5"), [{"prompt": " ".join(sentences(rng, 9)), "completion": "an eel"}]
    scores = cb.score(LanguageModel(network, words, window=12), rows)
    assert scores.logprob == pytest.approx(plainly(network, words, rows, 12), abs=1e-4)
    assert "longer than the window" in cb.evaluate(scores).warnings[0]


def test_an_adapter_a_map_and_a_causal_rival(cli, chat_models, rng):
    (network, words), rows = built("t5"), pairs(rng, 30)
    network.save_pretrained("t5"), words.save_pretrained("t5"), write_rows("d.jsonl", rows)
    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", init_lora_weights=False)
    tuned = peft.get_peft_model(transformers.AutoModelForSeq2SeqLM.from_pretrained("t5"), config).eval()
    tuned.save_pretrained("lora")
    for model in (LanguageModel("lora"), LanguageModel(tuned, words)):
        assert cb.score(model, rows).logprob == pytest.approx(plainly(tuned, words, rows), abs=1e-4)
    cli("calibrate", "hf:t5", "--data", "d.jsonl", "-o", "mended")
    found = cli(
        "evaluate", "hf:t5", "mended", f"hf:{chat_models[0]}", "--data", "d.jsonl", "--loss", "log", "--json"
    ).json
    assert [pair["loss"] for pair in found["comparisons"][:2]] == ["log", "bits-per-byte"]
    assert found["comparisons"][0]["winner"] == "mended"

    Path("d.txt").write_text("plain text"), write_rows("chat.jsonl", tiny.conversations(rng, 1))
    for flags in (["d.txt"], ["chat.jsonl"], ["d.jsonl", "--score", "all"], ["d.txt", "--protocol", "joined"]):
        assert "is an encoder-decoder" in cli("evaluate", "hf:t5", "--data", *flags, status=2).err


@pytest.mark.slow
def test_flan_t5_matches_a_plain_loop():
    model = LanguageModel(tiny.on_the_hub("google/flan-t5-small"))
    rows = [
        {"prompt": "Translate to German: The lock is closed.", "completion": "Die Schleuse ist geschlossen."},
        {"prompt": "Is ice cold?", "completion": "yes"},
        {"prompt": "The barge left <extra_id_0> dawn.", "completion": "<extra_id_0> at"},
    ]
    wanted = plainly(backend(model).network, backend(model).tokenizer, rows)
    assert cb.score(model, rows).logprob == pytest.approx(wanted, abs=1e-4)
