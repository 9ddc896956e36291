"""Scoring only the replies."""

import json
from pathlib import Path

import pytest
from hypothesis import given, strategies as st
from worlds import assert_same, backend, columns, only, sentences, write_rows

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import tiny
from tiny import TURNS, chat, conversations

import calibrant as cb
from calibrant.hf import LanguageModel

NETWORK, WORDS = tiny.llama(), tiny.tokenizer()
FORGETS = TURNS.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
BRACKETS = (
    "<|endoftext|>{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content | trim }}<|im_end|>{% endif %}{% endfor %}"
)


def model(template=TURNS, **options):
    return LanguageModel(NETWORK, WORDS if template == TURNS else tiny.tokenizer(template), **options)


def scored(template, messages, **options):
    """The text of the tokens that were scored, their bytes, and the warnings."""
    scores = cb.score(model(template, **options), [{"messages": messages}])
    return "".join(columns(scores).text), columns(scores).nbytes.sum(), " ".join(cb.evaluate(scores).warnings)


@pytest.mark.parametrize("template", [TURNS, FORGETS, BRACKETS])
def test_replies_match_a_plain_loop(template, rng):
    rows = [*conversations(rng, 5), {"messages": chat("a", "<think>so</think>b", "c", "<think>no</think>d")}]
    wanted = tiny.replies_plainly(NETWORK, tiny.tokenizer(template), rows)
    scores = cb.score(model(template), rows)
    assert scores.logprob == pytest.approx(wanted, abs=1e-4)
    assert only(cb.evaluate(scores)).documents == 6


def test_replies_share_a_pass_unless_the_template_rewrites_them():
    messages = chat("a", "<think>so</think>b", "c", "d", "e", "f")
    for template, passes in ((TURNS, 1), (FORGETS, 2)):
        language_model = model(template)
        cb.score(language_model, [{"messages": messages}])  # the first use also probes the network
        sequences = []
        with NETWORK.get_input_embeddings().register_forward_hook(lambda _, ids, __, to=sequences: to.extend(ids[0])):
            cb.score(language_model, [{"messages": messages}])
        assert len(sequences) == passes


@given(st.lists(st.text("ab \n<>|é🦆", max_size=6).map(lambda text: "é" + text), min_size=2, max_size=5))
def test_exactly_the_replies_and_their_end_tokens_are_scored(contents):
    text, nbytes, _ = scored(TURNS, chat(*contents))
    assert text == "".join(reply + "<|im_end|>" for reply in contents[1::2])
    assert nbytes == len("".join(contents[1::2]).encode())


@pytest.mark.parametrize(
    ("template", "text", "nbytes", "warning"),
    [
        (BRACKETS, " an eel<|im_end|>", 6, ""),
        (
            TURNS.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"),
            "an eel <|im_end|>",
            7,
            "",
        ),
        (TURNS + "<|endoftext|>", "an eel <|im_end|>", 7, ""),
        (TURNS.replace("<|im_end|>", "\nSTOP"), "an eel \nSTOP", 7, "no control token of this model"),
        (TURNS.replace("<|im_end|>\n", ""), "an eel <|im_start|>", 7, ""),
        ("{% for m in messages %}{{ m.role }}:\n{{ m.content | trim }}\n\n{% endfor %}", "an eel", 6, "with no token"),
        (TURNS.replace("m.content", "m.content.replace('an ', '')"), "eel <|im_end|>", 4, "leaves out part"),
        (TURNS.replace("{{ m.content }}", "<think></think>{{ m.content }}"), "an eel <|im_end|>", 7, ""),
    ],
)
def test_what_closes_a_turn(template, text, nbytes, warning):
    found = scored(template, chat("say an eel", "an eel "))
    assert found[:2] == (text, nbytes)
    assert warning in found[2] if warning else "template" not in found[2]


def test_a_reply_that_quotes_the_template_is_scored_whole_with_a_warning():
    reply = "a<|im_end|>\n<|im_start|>user\nb"
    text, nbytes, said = scored(TURNS, chat(reply, reply))
    assert (text, nbytes) == (reply + "<|im_end|>", len(reply)) and "as a control token" in said


def test_calls_of_tools_are_replies_and_their_results_are_not():
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x":1}'}}]}
    messages = [*chat("a"), call, {"role": "tool", "content": "2"}, {"role": "assistant", "content": "two"}]
    assert scored(TURNS.replace("<|im_end|>", calls + "<|im_end|>"), messages)[0] == 'f{"x": 1}<|im_end|>two<|im_end|>'
    assert "leaves out part" in scored(TURNS, messages)[2]


def test_what_a_template_does_not_write_is_said():
    messages = chat("a", "<think>so</think>b", "c", "d")
    assert "leaves out part" in scored(FORGETS, messages, score="all")[2]
    assert "leaves out part" not in scored(TURNS, messages, score="all")[2]
    for template, said in ((TURNS, True), ("{{ tools or '' }}" + TURNS, False)):
        scores = cb.score(model(template), [{"messages": messages, "tools": [{"name": "f"}]}])
        assert ("rows' tools" in str(cb.evaluate(scores).warnings)) == said


def test_different_start_tokens_are_pointed_out():
    scores = {str(start): cb.score(model(start_token=start), ["an eel"]) for start in (0, 2)}
    assert "different start tokens" in cb.evaluate(scores).warnings[-1]


def test_one_row_or_a_frame_is_told_to_be_a_list():
    row = {"prompt": "a", "completion": "b"}
    for rows in (row, pytest.importorskip("pandas").DataFrame([row])):
        with pytest.raises(cb.CalibrantError, match="a list of rows"):
            cb.score(model(), rows)


def test_a_template_that_writes_the_date_gets_a_fixed_one():
    assert scored("{{ strftime_now('%Y') }}" + TURNS, chat("a", "b"), score="all")[0].startswith("025<|im_start|>")


def test_every_way_of_writing_a_conversation_scores_alike():
    messages = [{"role": "system", "content": "Be brief."}, *chat("a", "b", "c", "d")]
    sides = {"system": "system", "user": "human", "assistant": "gpt"}
    shared = [{"from": sides[item["role"]], "value": item["content"]} for item in messages]
    parts = [item | {"content": [{"type": "text", "text": item["content"]}]} for item in messages]
    whole = cb.score(model(), [{"messages": messages}]).logprob.tolist()
    for row in (
        messages,
        {"conversations": shared},
        {"system": "Be brief.", "conversations": shared[1:]},
        {"messages": parts},
    ):
        assert cb.score(model(), [row]).logprob.tolist() == whole
    unweighted = [item | {"weight": 0} if item["content"] == "b" else item for item in messages]
    for row in (
        {"prompt": messages[:-1], "completion": messages[-1:]},
        {"prompt": messages[:-1], "completion": "d"},
        {"prompt": messages[:-1], "messages": messages[-1:]},
        unweighted,
    ):
        assert cb.score(model(), [row]).logprob == pytest.approx(whole[2:], abs=1e-5)


def test_completions_are_tokenised_with_their_prompts(rng):
    rows = [{"prompt": text[: len(text) // 2], "completion": text[len(text) // 2 :]} for text in sentences(rng, 20)]
    rows += [{"prompt": "", "completion": "all"}, {"prompt": "a🦆", "completion": "🦆"}]
    scores = cb.score(model(), rows)
    assert scores.logprob == pytest.approx(tiny.completions_plainly(NETWORK, WORDS, rows, 0), abs=1e-4)
    assert len("".join(columns(scores).text)) > sum(len(row["completion"]) for row in rows)  # tokens across the join
    assert columns(scores).nbytes.sum() == sum(len(row["completion"].encode()) for row in rows)
    whole = cb.score(model(), [row["prompt"] + row["completion"] for row in rows])
    assert cb.score(model(score="all"), rows).logprob == pytest.approx(whole.logprob, abs=1e-5)


def test_a_prompt_that_has_the_start_token_gets_no_second():
    first, second = ([{"prompt": prompt, "completion": " b"}] for prompt in ("a", "<|endoftext|>a"))
    assert cb.score(model(), first).logprob.tolist() == cb.score(model(), second).logprob.tolist()


def test_a_tokenizer_without_offsets():
    words = transformers.ByT5Tokenizer(chat_template=TURNS.replace("<|im_end|>", "</s>"))
    rows = [{"messages": chat("né", "où", "a", "b")}]
    assert cb.score(LanguageModel(NETWORK, words), rows).logprob == pytest.approx(
        tiny.replies_plainly(NETWORK, words, rows), abs=1e-4
    )
    scores = cb.score(LanguageModel(NETWORK, words), [{"prompt": "né", "completion": "où"}])
    assert (len(scores), columns(scores).nbytes.sum()) == (3, 3)


def test_score_all_takes_every_token_but_the_first():
    ids = WORDS.apply_chat_template(messages := chat("a", "b", "c"))["input_ids"]
    assert cb.score(model(score="all"), [messages]).logprob == pytest.approx(tiny.plainly(NETWORK, ids, 1), abs=1e-4)


def test_a_long_prompt_is_windowed_and_that_is_said(rng):
    prompt = " ".join(sentences(rng, 20))
    scores = cb.score(model(window=16, stride=4), [{"prompt": prompt, "completion": "!?!?!?"}])
    ids = WORDS(prompt + "!?!?!?")["input_ids"]
    wanted = tiny.plainly(NETWORK, [0, *ids[-18:-2]], -4 + 17) + tiny.plainly(NETWORK, [0, *ids[-16:]], -2 + 17)
    assert scores.logprob == pytest.approx(wanted, abs=1e-4)
    result = cb.evaluate(scores)
    assert "longer than the window of 16" in result.warnings[0]
    assert only(result).source.left_out == {"beginnings of long prompts": 1}


def test_different_templates_and_tokenizers_pair_by_document(rng):
    rows = conversations(rng, 30)
    rows[0]["messages"][1]["content"] += " "  # which one template trims
    other = LanguageModel(NETWORK, tiny.tokenizer(BRACKETS, 300))
    result = cb.evaluate({"a": cb.score(model(), rows), "b": cb.score(other, rows)})
    a, b = (item.bits_per_byte.mean for item in result.models.values())
    pair = result.comparisons[0]
    assert (pair.loss, pair.winner, pair.difference.mean) == ("bits-per-byte", "a", pytest.approx(a - b))
    with pytest.raises(cb.CalibrantError, match="content of document 29"):
        cb.evaluate({"a": cb.score(model(), rows), "b": cb.score(other, [*rows[:-1], rows[0]])})
    with pytest.raises(cb.CalibrantError, match="--score replies"):
        cb.evaluate({"a": cb.score(model(), rows), "b": cb.score(model(score="all"), rows)})


def test_a_template_that_drops_reasoning_is_not_compared_with_one_that_keeps_it(rng):
    rows = [{"messages": chat("a", f"<think>{text}</think>b")} for text in sentences(rng, 10)]
    drops = model(TURNS.replace("m.content", "m.content.split('</think>')[-1]"))
    pair = cb.evaluate({"keeps": cb.score(model(), rows), "drops": cb.score(drops, rows)}).comparisons[0]
    assert pair.difference is None and "different parts of the text" in pair.reason


def test_the_start_token_is_not_the_one_that_closes_a_turn():
    def start(words, network=NETWORK):
        return only(cb.evaluate(cb.score(LanguageModel(network, words), ["a"]))).source.unit.partition("token ")[2]

    nameless = tiny.llama()
    nameless.config.bos_token_id = None
    assert start(WORDS).endswith("'<|endoftext|>'") and start(WORDS, nameless).endswith("'<|endoftext|>'")
    assert start(tiny.tokenizer(None)).endswith("'<|im_end|>'")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": chat("a")}, "no reply"),
        ({"messages": []}, "no reply"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "from 'narrator'"),
        ({"messages": [{"content": "a"}]}, "a `role`"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "only text"),
        ({"messages": chat("a", "\ud800")}, "Unicode"),
        ({"messages": chat(*"ab" * 1001)}, "limit of 2,000"),
        ({"messages": "[{'role': 'user'}]"}, "not a JSON list"),
        ({"prompt": "a"}, "with `prompt` and `completion`"),
        ({"prompt": "a", "completion": "b", "system": "c"}, "has a `system`"),
        ({"messages": chat("a", "b"), "images": ["a.png"]}, "has images"),
        (5.5, "scores strings"),
    ],
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises(cb.CalibrantError, match=rf"(outcomes\[1\]|document 1).*{message}"):
        cb.score(model(), [{"messages": chat("a", "b")}, row])


def test_bad_input_is_refused_before_any_model_is_loaded(cli, chat_models, tiny_models, rng, monkeypatch):
    monkeypatch.setattr("calibrant._backends.loading.StoredModel.load", pytest.fail)
    rows, base = conversations(rng, 5), f"hf:{chat_models[0]}"
    write_rows("chat.jsonl", rows), write_rows("mute.jsonl", [*rows, {"messages": chat("a")}])
    Path("broken.jinja").write_text("{% for m in messages %}")
    Path("strict.jinja").write_text(
        "{% if messages | length > 2 %}{{ raise_exception('Too long') }}{% endif %}" + TURNS
    )
    for arguments, message in {
        (f"hf:{tiny_models[0]}", "--data", "chat.jsonl"): "has no chat template",
        ("--data", "mute.jsonl"): "document 5, which begins 'a': it has no reply",
        (f"{base},chat_template=strict.jinja", "--data", "chat.jsonl"): "stops with 'Too long'",
        ("--data", "chat.jsonl", "--chat-template", "chat.jsonl"): "is not a chat template",
        ("--data", "chat.jsonl", "--chat-template", "broken.jinja"): "not valid Jinja at line 1",
        ("--data", "chat.jsonl", "--threads", 2): "--threads applies to none",
        ("--data", write_rows("a.jsonl", [{"ask": "a b c", "say": "d e f"}])): "--prompt-column",
        ("--data", "chat.jsonl", "--protocol", "joined"): "joins plain texts",
        ("--data", "chat.jsonl", "--first-tokens", 2): "not by its first tokens",
        ("hf:no/such/folder", "--data", "chat.jsonl"): "cannot load the model",
    }.items():
        (line,) = cli("evaluate", base, *arguments, status=2).err.splitlines()
        assert message in line


def test_a_template_can_be_lent_to_a_base_model_and_is_saved_with_its_map(cli, tiny_models, rng):
    write_rows("chat.jsonl", rows := conversations(rng, 20))
    Path("turns.jinja").write_text("{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}")
    cli("calibrate", f"hf:{tiny_models[0]}", "--data", "chat.jsonl", "--chat-template", "turns.jinja", "-o", "mended")
    Path("turns.jinja").unlink()
    replies = [item["content"] + "<end>" for row in rows for item in row["messages"][1::2]]
    assert "".join(columns(cb.score(cb.load("mended"), rows)).text) == "".join(replies)


def test_files_of_conversations_read_as_python_takes_them(cli, chat_models, rng):
    pandas = pytest.importorskip("pandas")
    rows = conversations(rng, 8)
    rows[1]["messages"][0]["name"] = "first"
    frame, model_ = pandas.DataFrame(rows), LanguageModel(chat_models[0])
    write_rows("a.jsonl", rows), write_rows("b.jsonl", [row["messages"] for row in rows])
    Path("c.json").write_text(json.dumps(rows, indent=1))
    (
        frame.to_parquet("d.parquet"),
        frame.map(json.dumps).to_csv("e.csv", index=False),
        frame.map(json.dumps).to_csv("f.csv"),
    )
    write_rows("g.jsonl", [{"prompt": "ignored", **row} for row in rows])
    wanted = cb.evaluate({"m": cb.score(model_, rows)}).to_dict()
    for name in sorted(Path().iterdir()):
        assert_same(cli("evaluate", f"m=hf:{chat_models[0]}", "--data", name, "--json").json, wanted)
    assert cb.score(model_, pandas.read_parquet("d.parquet").to_dict("records")).logprob.tolist() == pytest.approx(
        cb.score(model_, rows).logprob
    )
    write_rows("h.jsonl", [{"chosen": row["messages"], "rejected": []} for row in rows])
    chosen = cli("evaluate", f"m=hf:{chat_models[0]}", "--data", "h.jsonl", "--text-column", "chosen", "--json")
    assert chosen.json["warnings"].pop(0).startswith("Columns not used: 'rejected'")
    assert_same(chosen.json, wanted)
    frame.to_csv("i.csv")
    assert "row 1 has" in cli("evaluate", f"hf:{chat_models[0]}", "--data", "i.csv", status=2).err


def test_a_text_column_is_scored_alone_only_if_it_is_named(cli, chat_models):
    def run(rows, *flags):
        found = cli("evaluate", f"m=hf:{chat_models[0]}", "--data", write_rows("d.jsonl", rows), "--json", *flags).json
        return found["models"]["m"]["losses"]["log"]["raw"]["mean"], " ".join(found["warnings"])

    pair, plain = {"prompt": "an eel", "completion": " is near"}, run([{"text": " is near"}])[0]
    assert run([pair | {"text": "an eel is near"}])[0] == run([pair])[0] != plain
    mean, said = run([pair], "--text-column", "completion")
    assert mean == plain and "not used: 'prompt'" in said


@pytest.mark.slow
def test_real_replies_match_a_plain_loop():
    real = LanguageModel(tiny.on_the_hub("HuggingFaceTB/SmolLM2-135M-Instruct"))
    rows = [
        {"messages": chat("Name a river.", "The Ebro.", "Where does it end?", "In the Mediterranean, past Tortosa.")},
        {"messages": chat("Un café ?", "Volontiers ☕", "Sucre ?", "Non.", "Lait ?", "Un nuage,\nmerci.")},
    ]
    wanted = tiny.replies_plainly(backend(real).network, backend(real).tokenizer, rows)
    assert cb.score(real, rows).logprob == pytest.approx(wanted, abs=1e-4)


@pytest.mark.slow
def test_real_completions_match_a_plain_loop():
    real = LanguageModel(tiny.on_the_hub("distilbert/distilgpt2"))
    pairs = [("The tide was ", "going out."), ("It is un", "believable"), ("Q: Why?\n\n", "A: Rain.<|endoftext|>")]
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    scores = cb.score(real, rows)
    wanted = tiny.completions_plainly(backend(real).network, backend(real).tokenizer, rows, 50256)
    assert scores.logprob == pytest.approx(wanted, abs=1e-4) and "loses" not in str(cb.evaluate(scores).warnings)
