import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from worlds import assert_same, only, sentences

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import calibrant as cb
from calibrant._jobs import scoring
from calibrant.hf import AuditCallback, LanguageModel, LogitMapProcessor, use_loss

GEESE = "Nobody counted the geese."


def from_hub(name, **options):
    try:
        return LanguageModel(name, **options)
    except cb.CalibrantError as error:
        pytest.skip(f"the model could not be downloaded: {error}")


@pytest.fixture(scope="module")
def distilgpt2():
    return from_hub("distilbert/distilgpt2", batch_size=4)


def test_padding_and_the_start_token_do_not_change_a_score(distilgpt2):
    alone, batched = cb.score(distilgpt2, [GEESE]), cb.score(distilgpt2, [GEESE, GEESE * 5])
    assert (len(alone), alone._columns["nbytes"].sum()) == (6, 25)
    assert [alone.logprob.sum(), batched.logprob[:6].sum()] == pytest.approx([-35.9443] * 2, abs=2e-4)


def test_bytes_are_those_of_the_text_and_special_tokens_stay_text(distilgpt2):
    duck = cb.score(distilgpt2, ["🦆"])
    assert (len(duck), duck._columns["nbytes"].sum()) == (3, 4)
    assert len(cb.score(distilgpt2, ["<|endoftext|>"])) > 1


def test_the_reference_figures_and_verdicts(distilgpt2, data):
    texts = [json.loads(line)["text"] for line in (data / "wikitext2-sample.jsonl").read_text().splitlines()]
    sharp = LanguageModel(distilgpt2._network, distilgpt2._tokenizer, temperature=0.8)
    small, large, cheat = (cb.score(model, texts) for model in (distilgpt2, from_hub("openai-community/gpt2"), sharp))
    found = cb.evaluate({"distilgpt2": small, "gpt2": large})
    for model, wanted in zip(
        found.models.values(), [(4.14684, 1.39671, 1.32599), (3.71393, 1.30540, 1.18756)], strict=True
    ):
        assert (
            model.losses["log"].raw.mean,
            model.losses["shifted-loglog"].raw.mean,
            model.bits_per_byte.mean,
        ) == pytest.approx(wanted, abs=1e-4)
    assert "gpt2 is better than distilgpt2, by 0.4329 ± 0.0431" in repr(found)
    assert [pair.winner for pair in found.comparisons] == ["gpt2"] * 3
    found = cb.evaluate({"cheat": cheat, "honest": small})
    assert found.comparisons[2].raw_difference.high < 0 and found.models["cheat"].calibration.verdict == "miscalibrated"
    assert all("cheat" not in (pair.winner, pair.better_after_recalibration) for pair in found.comparisons)


@pytest.mark.parametrize("stride", [1, 2, 3, 4])
@pytest.mark.parametrize("start", ["auto", None])
def test_windows_score_each_token_once_and_begin_with_the_start_token(tiny_models, stride, start):
    model = LanguageModel(tiny_models[0], window=4, stride=stride, start_token=start)
    tokens, wanted = [256] * bool(start) + model._tokenizer("abcdefghij")["input_ids"], []
    for at in range(1, len(tokens)):
        end = min(4 if at <= 4 else 4 + -(-(at - 4) // stride) * stride, len(tokens) - 1)
        context = [256, *tokens[end - 3 : at]] if start else tokens[end - 4 : at]
        wanted.append(model._network(torch.tensor([context])).logits[0, -1].log_softmax(0)[tokens[at]].item())
    assert cb.score(model, ["abcdefghij"]).logprob == pytest.approx(wanted, abs=1e-5)


def test_a_model_that_caps_its_logits_runs_whole_and_one_that_looks_ahead_is_refused(tiny_models):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_models[0])
    sizes = {
        "vocab_size": 257,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "initializer_range": 0.5,
    }
    capped = transformers.Gemma2ForCausalLM(
        transformers.Gemma2Config(**sizes, num_key_value_heads=2, head_dim=8, final_logit_softcapping=2.0)
    )
    tokens = torch.tensor([[256, *tokenizer("hello")["input_ids"]]])
    scores = cb.score(LanguageModel(capped, tokenizer), ["hello", "hi"])
    assert capped.training and -scores.logprob[:5].mean() == pytest.approx(
        capped(tokens, labels=tokens).loss.item(), abs=1e-5
    )
    with pytest.raises(cb.CalibrantError, match="later tokens"):
        cb.score(LanguageModel(transformers.BertLMHeadModel(transformers.BertConfig(**sizes)), tokenizer), ["hello"])


def test_first_tokens_are_a_distribution_audited_by_its_samples(tiny_models):
    model = LanguageModel(tiny_models[1]).first_tokens(2)
    assert np.exp(model.log_prob([(256,), *((a, b) for a in range(256) for b in range(257))])).sum() == pytest.approx(
        1, abs=1e-5
    )
    own = only(cb.evaluate(cb.score(model, model.sample(3000, rng=1), samples=4096)))
    assert own.calibration.verdict != "miscalibrated"
    assert own.calibration.expected_surprisal.mean == pytest.approx(own.losses["log"].raw.mean, abs=0.15)
    text = cb.evaluate(cb.score(model, sentences(np.random.default_rng(0), 300)))
    assert only(text).calibration.verdict == "miscalibrated" and "its own samples" in " ".join(repr(text).split())


def test_a_calibrated_language_model_saves_scores_and_generates(cli, tiny_models, rng):
    Path("text.txt").write_text("\n".join(texts := sentences(rng, 100)))
    cli("calibrate", f"hf:{tiny_models[1]}", "--data", "text.txt", "-o", "mended")
    assert (
        cli("evaluate", f"hf:{tiny_models[1]}", "mended", "--data", "text.txt", "--json").json["comparisons"][0][
            "winner"
        ]
        == "mended"
    )
    model = cb.load("mended")
    generated = model._network.generate(
        torch.tensor([[256]]),
        logits_processor=[LogitMapProcessor(model.logit_map)],
        do_sample=True,
        top_k=0,
        max_new_tokens=1,
        output_scores=True,
        return_dict_in_generate=True,
    )
    first = model._tokenizer(texts[0])["input_ids"][0]
    assert generated.scores[0][0, first].item() == pytest.approx(cb.score(model, texts[:1]).logprob[0], abs=1e-5)
    stored = cb.load(Path(__file__).parent / "fixtures/saved/1-language-model", model=LanguageModel(tiny_models[0]))
    assert stored.logit_map.slopes == (1.5, 0.5)


def test_a_killed_run_resumes_and_refuses_anything_else(cli, tiny_models, rng):
    Path("text.txt").write_text("\n".join(sentences(rng, 6000)))
    model, rest = f"hf:{tiny_models[0]}", ["--data", "text.txt", "-o", "out.parquet"]
    with subprocess.Popen([sys.executable, "-m", "calibrant", "score", model, *rest]) as process:
        while process.poll() is None and not Path("out.parquet.parts/shard-000001.parquet").exists():
            time.sleep(0.01)
        process.kill()
    assert not Path("out.parquet").exists()
    assert "weights was" in cli("score", f"hf:{tiny_models[1]}", *rest, status=2).err
    assert "stride was" in cli("score", model, *rest, "--stride", 3, status=2).err
    Path("other.txt").write_text("other")
    assert "data was" in cli("score", model, *rest, "--data", "other.txt", status=2).err
    assert "finished shard" in cli("score", model, *rest).err and not Path("out.parquet.parts").exists()
    assert_same(
        cli("evaluate", "m=out.parquet", "--json").json,
        cli("evaluate", f"m={model}", "--data", "text.txt", "--json").json,
    )


def test_until_settled_and_non_local_losses(cli, tiny_models, rng, monkeypatch):
    monkeypatch.setattr(scoring, "SHARD_CHARACTERS", 2000)
    Path("text.txt").write_text("\n".join(sentences(rng, 500)))
    found = cli(
        "evaluate",
        f"a=hf:{tiny_models[0]}",
        f"b=hf:{tiny_models[1]}",
        "--data",
        "text.txt",
        "--until-settled",
        "--loss",
        "log",
        "--loss",
        "quadratic",
        "--json",
    ).json
    assert [pair["winner"] for pair in found["comparisons"]] == ["a", "a"]
    assert found["settings"]["stopping"]["rows_scored"] == found["models"]["a"]["documents"] < 100


def test_a_map_that_was_fitted_to_other_weights_is_warned_of(tiny_models, tmp_path, rng):
    model, texts = LanguageModel(tiny_models[0]), sentences(rng, 20)
    cb.calibrate(model, texts).save(tmp_path / "same")
    assert "other weights" not in str(cb.evaluate(cb.score(cb.load(tmp_path / "same"), texts)).warnings)
    for weight in model._network.parameters():
        weight.data = weight.data.round(decimals=1)
    cb.calibrate(LanguageModel(model._network, model._tokenizer), texts).save(tmp_path / "rounded")
    with pytest.warns(UserWarning, match="other weights"):
        assert "other weights" in cb.evaluate(cb.score(cb.load(tmp_path / "rounded"), texts)).warnings[0]


def test_a_folder_without_a_tokenizer_and_a_type_that_would_be_ignored(tiny_models, tmp_path):
    model = LanguageModel(tiny_models[0])
    model._network.save_pretrained(tmp_path)
    with pytest.raises(cb.CalibrantError, match="tokenizer"):
        LanguageModel(tmp_path)
    with pytest.raises(cb.CalibrantError, match="keeps its type"):
        LanguageModel(model._network, model._tokenizer, dtype="bfloat16")


def test_an_unknown_model(cli, tmp_path):
    Path("text.txt").write_text("some text")
    assert "cannot load the model" in cli("evaluate", f"hf:{tmp_path}", "--data", "text.txt", status=2).err


def trainer_for(architecture, folder, accumulation):
    torch.manual_seed(0)
    if architecture == "gpt2":
        config = transformers.GPT2Config(
            vocab_size=30, n_embd=16, n_layer=1, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
        )
    else:
        config = transformers.LlamaConfig(
            vocab_size=30, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
        )
    tokens = torch.randint(30, (4, 8))
    rows = [
        {"input_ids": row, "labels": torch.where(torch.arange(8) < length, row, -100)}
        for row, length in zip(tokens, (8, 2, 5, 1), strict=True)
    ]
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4 // accumulation,
        gradient_accumulation_steps=accumulation,
        max_steps=1,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0,
        report_to=[],
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    return transformers.Trainer(
        transformers.AutoModelForCausalLM.from_config(config), arguments, train_dataset=rows, eval_dataset=rows
    ), rows


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("per", ["token", "sequence"])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_trainers_gradient_does_not_depend_on_accumulation(architecture, per, accumulation, tmp_path):
    trainer, rows = trainer_for(architecture, tmp_path, accumulation)
    tokens, labels = (torch.stack([row[key] for row in rows]) for key in ("input_ids", "labels"))
    parameters = list(trainer.model.parameters())
    loss = cb.torch.local_loss(
        trainer.model(tokens).logits[:, :-1].transpose(1, 2), labels[:, 1:], "shifted-loglog", per=per
    )
    wanted = [
        value.detach() - gradient
        for value, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True)
    ]
    use_loss(trainer, "shifted-loglog", per=per).train()
    torch.testing.assert_close([value.detach() for value in parameters], wanted, atol=1e-6, rtol=1e-5)


def test_the_callback_logs_the_audit(tmp_path):
    trainer, _ = trainer_for("llama", tmp_path, 1)
    trainer.add_callback(callback := AuditCallback(trainer))
    metrics = trainer.evaluate()
    assert trainer.state.log_history[-1]["audit_log"] == pytest.approx(metrics["eval_loss"], abs=1e-5)
    assert only(callback.evaluation).observations == 12
