"""A shared prefix is run once, and a long conversation is written once. Neither changes the scores."""

import re
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, strategies as st
from worlds import sentences

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import tiny

import calibrant as cb
from calibrant._text import row_tokenizer
from calibrant._text.prefixes import MIN_PREFIX, count_shared, group_by_prefix
from calibrant._text.rows import Conversation
from calibrant._text.windows import Window

SMALL = {"vocab_size": tiny.SIZE, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
ATTENDING = SMALL | {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def words():
    return tiny.tokenizer()


@pytest.fixture
def questions(rng):
    """Twelve completions after one long context, six after another, and two with none."""
    first, second = (" ".join(sentences(rng, 30))[:size] for size in (500, 330))
    texts = zip([first] * 12 + [second] * 6 + [""] * 2, sentences(rng, 20), sentences(rng, 20), strict=True)
    rows = [
        {"prompt": f"{context} {question[:20]}", "completion": f" {answer[:20]}"} for context, question, answer in texts
    ]
    return [rows[index] for index in rng.permutation(20)]


@pytest.mark.parametrize(
    ("family", "options", "shares"),
    [
        ("llama", ATTENDING, True),
        ("gpt2", {"vocab_size": tiny.SIZE, "n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.2}, True),
        ("gemma2", ATTENDING | {"head_dim": 16, "sliding_window": 24}, True),
        ("bloom", SMALL | {"n_head": 2}, True),
        ("mamba", SMALL | {"state_size": 4}, False),
    ],
)
def test_a_prefix_is_run_once_where_the_network_allows_and_scores_as_a_plain_loop(
    words, questions, family, options, shares
):
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **options)).eval()
    model, run = cb.hf.LanguageModel(network, words, start_token=0), []
    wanted = tiny.completions_plainly(network, words, questions, 0)
    network.get_input_embeddings().register_forward_hook(lambda _, given, __: run.append(given[0].numel()))
    assert cb.score(model, questions).logprob == pytest.approx(wanted, abs=1e-4)
    total = sum(len(words(row["prompt"] + row["completion"]).input_ids) for row in questions)
    assert (sum(run) < 0.45 * total) == shares


@pytest.mark.filterwarnings("error::FutureWarning")
def test_an_adapter_shares_a_prefix_too(words, questions):
    peft = pytest.importorskip("peft")
    network = peft.get_peft_model(tiny.llama(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    model = cb.hf.LanguageModel(network, words, start_token=0)
    wanted = tiny.completions_plainly(network, words, questions, 0)
    assert cb.score(model, questions).logprob == pytest.approx(wanted, abs=1e-4) and model.backend.shares_prefixes()


def count_decoded(run, monkeypatch):
    """Have llama.cpp append the length of each of its steps to a list."""
    from calibrant._backends.llama_cpp import LlamaContext

    decode = LlamaContext._decode
    monkeypatch.setattr(
        LlamaContext, "_decode", lambda own, tokens, *rest: run.append(len(tokens)) or decode(own, tokens, *rest)
    )


def test_llama_cpp_runs_a_prefix_once(peers, chat_models, questions, tmp_path, monkeypatch):
    pytest.importorskip("llama_cpp")
    model, run = cb.gguf.LanguageModel(tiny.as_gguf(chat_models[0], tmp_path / "m.gguf")), []
    count_decoded(run, monkeypatch)
    alone = np.concatenate([cb.score(model, [row]).logprob for row in questions])
    total = sum(run)
    assert cb.score(model, questions).logprob == pytest.approx(alone, abs=5e-3)
    assert sum(run) - total < 0.45 * total and min(run) >= 32


@given(st.lists(st.lists(st.integers(0, 1), max_size=4), min_size=1, max_size=9), st.integers(0, 100))
def test_groups_share_what_they_claim_and_save_at_least_what_one_group_would(paths, overhead):
    windows = make_windows(np.repeat([2, *path], MIN_PREFIX) for path in paths)
    groups, rest = group_by_prefix(windows, overhead)
    grouped = [window for group in groups for window in group.windows]
    assert sorted(window.first for window in grouped + rest) == list(range(len(paths)))
    for shared, members in groups:
        assert len({tuple(window.tokens[:shared]) for window in members}) == 1
        assert all(window.positions[0] >= shared for window in members)
    common = min(count_shared(windows[0].tokens[:-1], window.tokens[:-1]) for window in windows)
    assert count_saved(groups, overhead) >= max((len(paths) - 1) * common - overhead, 0)


def make_windows(contexts):
    return [Window(np.append(each, 5), np.array([len(each)]), np.array([5]), at) for at, each in enumerate(contexts)]


def count_saved(groups, overhead):
    prefixes = [np.empty(0), *(group.prefix for group in groups)]
    new_tokens = sum(len(prefix) - count_shared(before, prefix) for before, prefix in pairwise(prefixes))
    return sum(len(group.windows) * group.shared - overhead for group in groups) - new_tokens


@pytest.mark.parametrize("turn", [10, 100])
def test_contexts_that_grow_turn_by_turn_cost_in_proportion_to_the_turns(turn, rng):
    def count_run(turns):
        history = rng.integers(100, size=turns * turn)
        windows = make_windows(np.append(history[: number * turn], 50) for number in range(turns))
        return sum(window.size for window in windows) - count_saved(group_by_prefix(windows, 64)[0], 64)

    assert count_run(1000) < 12 * count_run(100) < 12 * 100 * (2 * turn + 64)


@pytest.mark.parametrize("kind", ["llama", "sliding window", "gguf"])
def test_nested_prefixes_are_each_run_once(kind, words, rng, request, tmp_path, monkeypatch):
    examples, *questions = (" ".join(sentences(rng, 30))[:size] for size in (400, *[200] * 5))
    rows = [
        {"prompt": f"{examples} {question}", "completion": f" {choice[:8]}"}
        for question in questions
        for choice in sentences(rng, 4)
    ]
    run = []
    if kind == "gguf":
        pytest.importorskip("llama_cpp")
        request.getfixturevalue("peers")
        model = cb.gguf.LanguageModel(tiny.as_gguf(request.getfixturevalue("chat_models")[0], tmp_path / "m.gguf"))
        count_decoded(run, monkeypatch)
    else:
        options = {"model_type": "llama"} if kind == "llama" else {"model_type": "gemma2", "sliding_window": 24}
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**options, **ATTENDING, head_dim=16)
        network = transformers.AutoModelForCausalLM.from_config(config).eval()
        network.get_input_embeddings().register_forward_hook(lambda _, given, __: run.append(given[0].numel()))
        model = cb.hf.LanguageModel(network, words, start_token=0)
    alone = np.concatenate([cb.score(model, [row]).logprob for row in rows])
    total = sum(run)
    for _ in range(2):  # The first run also checks the cache.
        run.clear()
        assert cb.score(model, rows).logprob == pytest.approx(alone, abs=5e-3 if kind == "gguf" else 1e-4)
    # One level of sharing would leave over a quarter of the tokens, or a third in llama.cpp's steps of 32.
    assert sum(run) < (0.32 if kind == "gguf" else 0.22) * total


def tokenize(model, messages):
    """What is scored of a conversation, with its contexts and notes, or the refusal."""
    row = Conversation(messages, [at for at, message in enumerate(messages) if message["role"] == "assistant"])
    try:
        shard = model.tokenize([row], np.arange(1))
    except cb.CalibrantError as error:
        return str(error)
    return shard.text.tolist(), shard.nbytes.tolist(), shard.contexts().tolist(), shard.origin


NUMBERED = tiny.TURNS.replace("<|im_start|>", "<|im_start|>{{ loop.index }}", 1)


@pytest.mark.parametrize(("template", "is_linear"), [(tiny.TURNS, True), (NUMBERED, False)])
def test_a_long_conversation_is_written_once_if_its_turns_do_not_depend_on_their_place(
    rng, monkeypatch, template, is_linear
):
    model, written = cb.hf.LanguageModel(tiny.llama(), tiny.tokenizer(template)), []
    messages, render = tiny.chat(*(text[:12] for text in sentences(rng, 80))), model.backend.render
    monkeypatch.setattr(
        model.backend, "render", lambda own, given: written.append(len(given["messages"])) or render(own, given)
    )
    found = tokenize(model, messages)
    assert (sum(written) < 12 * len(messages)) == is_linear
    monkeypatch.setattr(row_tokenizer, "_FEW_REPLIES", 1000)
    assert found == tokenize(model, messages) and not isinstance(found, str)


@pytest.mark.slow
def test_every_real_template_gives_the_same_tokens_turn_by_turn(peers, monkeypatch):
    from test_real_templates import MARKUP, ROWS

    network = tiny.llama(vocab_size=512, max_position_embeddings=16384, num_hidden_layers=1)
    messages = [*ROWS["system"]["messages"], *ROWS["reasoning"]["messages"], *ROWS["tools"]["messages"]]
    for path in sorted((peers / "llama-source/models/templates").glob("*.jinja")):
        words = tiny.tokenizer(template := re.sub(r"strftime_now\([^)]*\)", "'2025-01-01'", path.read_text("utf-8")))
        words.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": sorted(set(MARKUP.findall(template)))})
        model, found = cb.hf.LanguageModel(network, words), []
        for few in (1, 1000):
            monkeypatch.setattr(row_tokenizer, "_FEW_REPLIES", few)
            found.append([tokenize(model, each) for each in (messages, messages[:5] + messages[1:5])])
        assert found[0] == found[1], path.name
