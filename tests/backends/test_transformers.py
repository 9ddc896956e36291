import json
from pathlib import Path

import pytest
from worlds import FIXTURES, backend, sentences

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from tiny import on_the_hub

import calibrant as cb
from calibrant.hf import LanguageModel, LogitMapProcessor

GEESE = "Nobody counted the geese."


def from_hub(name, **options):
    return LanguageModel(on_the_hub(name), **options)


@pytest.fixture(scope="module")
def distilgpt2():
    return from_hub("distilbert/distilgpt2", batch_size=4)


@pytest.mark.slow
def test_padding_and_the_start_token_do_not_change_a_score(distilgpt2):
    alone, batched = cb.score(distilgpt2, [GEESE]), cb.score(distilgpt2, [GEESE, GEESE * 5])
    assert (len(alone), alone.columns.nbytes.sum()) == (6, 25)
    assert [alone.logprob.sum(), batched.logprob[:6].sum()] == pytest.approx([-35.9443] * 2, abs=2e-4)


@pytest.mark.slow
def test_bytes_are_those_of_the_text_and_special_tokens_stay_text(distilgpt2):
    duck = cb.score(distilgpt2, ["🦆"])
    assert (len(duck), duck.columns.nbytes.sum()) == (3, 4)
    assert len(cb.score(distilgpt2, ["<|endoftext|>"])) > 1


@pytest.mark.slow
def test_the_reference_figures_and_verdicts(distilgpt2, data):
    texts = [json.loads(line)["text"] for line in (data / "wikitext2-sample.jsonl").read_text().splitlines()]
    sharp = LanguageModel(backend(distilgpt2).network, backend(distilgpt2).tokenizer, temperature=0.8)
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
    gap = found.comparisons[0].difference  # whose t interval is ± 0.0431, before skew lengthens it
    sides = sorted((gap.mean - gap.low, gap.high - gap.mean))
    assert gap.mean == pytest.approx(0.4329, abs=1e-4) and 0.043 < sides[0] < 0.045 and sides[1] < 0.06, sides
    assert [pair.winner for pair in found.comparisons] == ["gpt2"] * 3
    found = cb.evaluate({"cheat": cheat, "honest": small})
    assert found.comparisons[2].raw_difference.high < 0 and found.models["cheat"].calibration.verdict == "miscalibrated"
    assert all("cheat" not in (pair.winner, pair.better_after_recalibration) for pair in found.comparisons)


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
    generated = backend(model).network.generate(
        torch.tensor([[256]]),
        logits_processor=[LogitMapProcessor(model.logit_map)],
        do_sample=True,
        top_k=0,
        max_new_tokens=1,
        output_scores=True,
        return_dict_in_generate=True,
    )
    first = backend(model).tokenizer(texts[0])["input_ids"][0]
    assert generated.scores[0][0, first].item() == pytest.approx(cb.score(model, texts[:1]).logprob[0], abs=1e-5)
    stored = cb.load(FIXTURES / "saved/1-language-model", model=LanguageModel(tiny_models[0]))
    assert stored.logit_map.slopes == (1.5, 0.5)


def test_a_map_that_was_fitted_to_other_weights_is_refused(tiny_models, tmp_path, rng):
    model, texts = LanguageModel(tiny_models[0]), sentences(rng, 20)
    cb.calibrate(model, texts).save(tmp_path / "same")
    assert "other weights" not in str(cb.evaluate(cb.score(cb.load(tmp_path / "same"), texts)).warnings)
    for weight in backend(model).network.parameters():
        weight.data = weight.data.round(decimals=1)
    cb.calibrate(LanguageModel(backend(model).network, backend(model).tokenizer), texts).save(tmp_path / "rounded")
    with pytest.raises(cb.CalibrantError, match="other weights"):
        cb.load(tmp_path / "rounded")
    assert cb.load(tmp_path / "rounded", model=model).logit_map is not None


def test_a_folder_without_a_tokenizer_and_a_type_that_would_be_ignored(tiny_models, tmp_path):
    model = LanguageModel(tiny_models[0])
    backend(model).network.save_pretrained(tmp_path)
    with pytest.raises(cb.CalibrantError, match="tokenizer"):
        LanguageModel(tmp_path)
    with pytest.raises(cb.CalibrantError, match="keeps its type"):
        LanguageModel(backend(model).network, backend(model).tokenizer, dtype="bfloat16")
    half, tokenizer = backend(model).network.bfloat16(), backend(model).tokenizer
    assert LanguageModel(half, tokenizer).settings()["dtype"] == "bfloat16"
    with pytest.raises(cb.CalibrantError, match="keeps its type"):
        LanguageModel(half, tokenizer, dtype="float32")


def test_an_unknown_model(cli, tmp_path):
    Path("text.txt").write_text("some text")
    assert "cannot load the model" in cli("evaluate", f"hf:{tmp_path}", "--data", "text.txt", status=2).err
