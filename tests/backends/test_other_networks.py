"""Tokenizers that lose text, and networks that are not of the usual shape."""

from pathlib import Path

import numpy as np
import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

import calibrant as cb

TEXTS = [f"Barge {i} left the lock at dawn with {i * 7} sacks." for i in range(8)]
SMALL = {"vocab_size": 257, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
ATTENDING = SMALL | {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def words(tiny_models):
    return transformers.AutoTokenizer.from_pretrained(tiny_models[0])


def built(config, auto=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    return auto.from_config(config).eval()


def llama(**more):
    return built(transformers.LlamaConfig(**ATTENDING, **more))


def plainly(network, words, texts=TEXTS):
    """Each text run alone, after the start token."""
    found = []
    for text in texts:
        tokens = torch.tensor([[256, *words(text).input_ids]])
        with torch.no_grad():
            given = tokens[:, :-1]
            logits = network(input_ids=given, attention_mask=torch.ones_like(given)).logits[0, -given.shape[1] :]
        found += logits.log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0].tolist()
    return found


def unigram(normalizer=None):
    pieces = ["<unk>", "</s>", "▁", *"abcdefghijklmnopqrstuvwxyzB0123456789.</>"]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    if normalizer:
        core.normalizer = normalizer
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", unk_token="<unk>")


def said(model, texts):
    return " ".join(cb.evaluate(cb.score(model, texts)).warnings)


@pytest.mark.parametrize(
    ("normalizer", "text", "lost"),
    [(None, "a 潮汐 b", 6), (normalizers.Lowercase(), "Barge", 1), (normalizers.Replace("  ", " "), "a  b  c", 2)],
)
def test_lost_text_is_counted(normalizer, text, lost):
    assert f"tokenizer loses {lost} byte" in said(cb.hf.LanguageModel(llama(), unigram(normalizer)), [text])


def test_a_tokenizer_that_loses_text_names_no_winner_in_bits_per_byte(words):
    models_ = {"bytes": cb.hf.LanguageModel(llama(), words), "lossy": cb.hf.LanguageModel(llama(), unigram())}

    def compared(texts):
        result = cb.evaluate({name: cb.score(model, texts) for name, model in models_.items()})
        return next(item for item in result.comparisons if item.loss == "bits-per-byte")

    assert "loses" not in str(compared(TEXTS).reason)
    withheld = compared([text + "潮汐" * 9 for text in TEXTS])
    assert withheld.winner is None and "loses some of the text" in withheld.reason


def test_lost_text_is_told_on_every_route(cli):
    llama().save_pretrained("model"), unigram().save_pretrained("model")
    Path("d.txt").write_text("潮汐 a\nb 潮\n", "utf-8")
    assert "do not decode" in cli("score", "hf:model", "--data", "d.txt", "-o", "s.parquet").err
    for _ in range(2):  # a report beside the model is no input
        first = cli(
            "evaluate", "hf:model", "--data", "d.txt", "--first-tokens", 3, "--samples", 128, "--report", "model/r.json"
        )
    assert "vocabulary loses (6)" in first.err and "tokenizer loses some of the text" in first.out
    assert (
        "also an input" in cli("evaluate", "hf:model", "--data", "d.txt", "--report", "model/config.json", status=2).err
    )
    cb.run("hf:model", "d.txt", checkpoint="kept")
    (shard,) = Path("kept").glob("0/shard*")
    # Release 68b900e recorded neither the lost text nor a source, and so its shards are scored again.
    cb.load(shard).with_origin(notes=(), source=None, lost_bytes=0).save(shard)
    assert "loses 9 byte" in " ".join(cb.run("hf:model", "d.txt", checkpoint="kept").warnings)


def test_nor_does_it_win_where_the_tokens_are_cut_alike():
    tokenizers = {"cased": unigram(), "uncased": unigram(normalizers.Lowercase())}
    scores = {name: cb.score(cb.hf.LanguageModel(llama(), words), TEXTS) for name, words in tokenizers.items()}
    assert "uncased loses some of the text" in cb.evaluate(scores).comparisons[0].reason


def test_a_control_token_in_the_text_stays_text_or_is_refused(words):
    with pytest.raises(cb.CalibrantError, match="'</s>' only as a control token"):
        cb.score(cb.hf.LanguageModel(llama(), unigram()), ["a </s> b"])
    model = cb.hf.LanguageModel(llama(), words)
    assert len(cb.score(model, ["<end>"])) == 5 and "token" not in said(model, ["<end>"])


def long_rope():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "factor": 2.0}
    rope |= {"original_max_position_embeddings": 47, "rope_theta": 1e4}
    return llama(max_position_embeddings=94, rope_parameters=rope)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make", [long_rope, lambda: torch.ao.quantization.quantize_dynamic(llama(), {torch.nn.Linear})]
)
def test_scores_that_depend_on_the_batch_are_run_alone(words, make):
    network, texts = make(), [*TEXTS, TEXTS[0] + " And more."]
    model = cb.hf.LanguageModel(network, words, batch_size=9)
    assert cb.score(model, texts).logprob == pytest.approx(plainly(network, words, texts), abs=1e-4)
    assert "each window was run alone" in said(model, texts)


def tuned(kind):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(llama(), getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()


def with_images(kind, text, **vision):
    config = kind(text_config=text(**ATTENDING), vision_config=VISION | vision, image_token_index=0)
    return built(config, transformers.AutoModelForImageTextToText)


SHAPES = {
    "prompt tuning": lambda: tuned("PromptTuningConfig"),
    "prefix tuning": lambda: tuned("PrefixTuningConfig"),
    "mpt": lambda: built(transformers.MptConfig(vocab_size=257, d_model=16, n_heads=2, n_layers=1, max_seq_len=64)),
    "rwkv": lambda: built(transformers.RwkvConfig(**SMALL)),
    "mamba": lambda: built(transformers.MambaConfig(**SMALL)),
    "experts": lambda: built(transformers.MixtralConfig(**ATTENDING)),
    "llava": lambda: with_images(transformers.LlavaConfig, transformers.LlamaConfig),
    "mistral 3": lambda: with_images(transformers.Mistral3Config, transformers.MistralConfig, head_dim=8),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_networks_of_other_shapes_score_and_sample(words, shape):
    network = SHAPES[shape]()
    model = cb.hf.LanguageModel(network, words)
    scores = cb.score(model, TEXTS)
    assert scores.logprob == pytest.approx(plainly(network, words), abs=1e-4)
    assert not any("run alone" in warning for warning in cb.evaluate(scores).warnings)
    assert np.isfinite(cb.score(model, [" ".join(TEXTS)]).logprob).all()
    drawn, logprob = model.first_tokens(3)._generate(5, 1.0, (1.0,), np.random.default_rng(0))
    assert model.first_tokens(3).log_prob([tuple(row) for row in drawn]) == pytest.approx(logprob[0], abs=1e-3)


def test_a_saved_model_of_images_and_text_loads(words, tmp_path):
    (network := SHAPES["llava"]()).save_pretrained(tmp_path)
    words.save_pretrained(tmp_path)
    assert cb.score(cb.hf.LanguageModel(tmp_path), TEXTS).logprob == pytest.approx(plainly(network, words), abs=1e-4)


def test_offloaded_embeddings(words, tmp_path):
    (network := llama()).save_pretrained(tmp_path)
    places = dict.fromkeys(("model.layers", "model.norm", "model.rotary_emb"), "cpu")
    places |= dict.fromkeys(("model.embed_tokens", "lm_head"), "disk")
    offloaded = type(network).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "off")
    assert offloaded.device.type == "meta"
    scores = cb.score(cb.hf.LanguageModel(offloaded, words), TEXTS)
    assert scores.logprob == pytest.approx(plainly(network, words), abs=1e-4)


def test_a_network_that_fails_gives_one_error(words):
    config = transformers.RobertaConfig(**ATTENDING, is_decoder=True, max_position_embeddings=20)
    with pytest.raises(cb.CalibrantError, match=r"could not be run.*a smaller window"):
        cb.score(cb.hf.LanguageModel(built(config), words), TEXTS)


def trainer(network, folder, **options):
    return transformers.Trainer(network, transformers.TrainingArguments(folder, report_to=[], use_cpu=True, **options))


def loss_of(trainer, batch):
    items = trainer._get_num_items_in_batch([batch], torch.device("cpu"))
    return trainer.compute_loss(trainer.model, dict(batch), num_items_in_batch=items).item()


def test_use_loss_keeps_a_routers_loss(tmp_path):
    network = built(transformers.MixtralConfig(**ATTENDING, output_router_logits=True, router_aux_loss_coef=0.5))
    batch = dict.fromkeys(("input_ids", "labels"), torch.arange(24).view(2, 12))
    own = loss_of(trainer(network, tmp_path), batch)
    assert loss_of(cb.hf.use_loss(trainer(network, tmp_path), "log"), batch) == pytest.approx(own, abs=1e-5)


def test_use_loss_refuses_label_smoothing(tmp_path):
    with pytest.raises(cb.CalibrantError, match="label_smoothing_factor"):
        cb.hf.use_loss(trainer(llama(), tmp_path, label_smoothing_factor=0.1), "log")


@pytest.mark.parametrize("per", ["token", "sequence"])
@pytest.mark.parametrize(
    "packing", [{}, {"position_ids_start": 2}, {"return_seq_idx": True}, {"return_flash_attn_kwargs": True}]
)
def test_a_packed_row_is_several_sequences(tmp_path, per, packing):
    rows = [{"input_ids": list(range(start, start + length))} for start, length in ((3, 5), (20, 9), (50, 2))]
    packed = transformers.DataCollatorWithFlattening(**packing)(rows)
    padded = {"input_ids": torch.zeros(3, 9, dtype=int), "labels": torch.full((3, 9), -100)}
    for at, row in enumerate(rows):
        for column in padded.values():
            column[at, : len(row["input_ids"])] = torch.tensor(row["input_ids"])
    made = cb.hf.use_loss(trainer(llama(use_cache=False), tmp_path), "root", per=per)
    assert loss_of(made, packed) == pytest.approx(loss_of(made, padded), abs=1e-4)
