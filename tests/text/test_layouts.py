"""The layouts of rows that trainers take: each scores as the plain conversation that it stands for."""

import json
from functools import cache
from pathlib import Path

import pytest
from worlds import columns, only, write_rows

pytest.importorskip("torch"), pytest.importorskip("transformers")

import tiny
from tiny import TURNS, chat

import calibrant as cb
from calibrant.hf import LanguageModel

ASK, SAY, OTHER = "Name a fish.", "An eel.", "A barge."
PLAIN = chat(ASK, SAY)
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Vigo"}}}
WITH_CALLS = TURNS.replace(
    "{{ m.content }}",
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}",
)


@cache
def model(template=TURNS):
    return LanguageModel(tiny.llama(max_position_embeddings=4096), tiny.tokenizer(template))


def logprob(row, template=TURNS):
    return cb.score(model(template), [row]).logprob.tolist()


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"instruction": ASK, "input": "", "output": SAY}, PLAIN),
        ({"instruction": ASK, "input": "Be quick.", "output": SAY}, chat(f"{ASK}\nBe quick.", SAY)),
        ({"instruction": ASK, "context": "Eels swim.", "response": SAY}, chat(f"{ASK}\nEels swim.", SAY)),
        ({"instruction": ASK, "output": SAY, "text": f"### Instruction: {ASK} ### Response: {SAY}"}, PLAIN),
        ({"instruction": ASK, "output": SAY, "prompt": f"### Instruction: {ASK} ### Response: {SAY}"}, PLAIN),
        ({"question": ASK, "context": "Hi", "answers": {"text": [SAY], "answer_start": [0]}}, chat(f"{ASK}\nHi", SAY)),
        ({"question": ASK, "answer": json.dumps([SAY, OTHER])}, PLAIN),
        ({"conversation": json.dumps([{"input": ASK, "output": SAY}])}, PLAIN),
        (
            {"chosen": chat("Hi", "Yes", ASK, SAY), "rejected": chat("Hi", "Yes", ASK, OTHER)},
            chat("Hi", "Yes", ASK, SAY),
        ),
        (
            {key: f"\n\nHuman: {ASK}\n\nAssistant: {text}" for key, text in (("chosen", SAY), ("rejected", OTHER))},
            PLAIN,
        ),
        ({"Question": ASK, "Answer": SAY}, PLAIN),
        ({"system_prompt": "Hi", "question": ASK, "response": SAY}, [{"role": "system", "content": "Hi"}, *PLAIN]),
        ({"prompt": ASK, "chosen": SAY, "rejected": OTHER}, PLAIN),
        ({"prompt": PLAIN[:1], "chosen": PLAIN[1:], "rejected": chat(ASK, OTHER)[1:]}, PLAIN),
        ({"prompt": ASK, "chosen": PLAIN, "rejected": chat(ASK, OTHER)}, PLAIN),
        ({"conversations": [{"from": "human", "value": ASK}], "chosen": {"from": "gpt", "value": SAY}}, PLAIN),
        ({"messages": [PLAIN[0], PLAIN[1] | {"content": [{"type": "output_text", "text": SAY}]}]}, PLAIN),
    ],
)
def test_a_layout_scores_as_its_conversation(row, messages):
    wanted = tiny.plainly(
        model().backend.network,
        tiny.tokenizer().apply_chat_template(messages)["input_ids"][:-1],
        len(tiny.tokenizer().apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]),
    )
    assert logprob(row) == pytest.approx(wanted, abs=1e-4)


def test_without_a_template_an_instruction_is_a_plain_prompt():
    wanted = logprob({"prompt": f"{ASK}\n\n", "completion": SAY}, None)
    assert logprob({"instruction": ASK, "output": SAY}, None) == wanted


@pytest.mark.parametrize("mask", [{"weight": 0}, {"loss": False}, {"train": False}, {"masked": True}, {"loss_mask": 0}])
def test_a_masked_reply_is_context(mask):
    first, reply, *rest = chat("Hi", OTHER, ASK, SAY)
    scores = cb.score(model(), [{"messages": [first, reply | mask, *rest]}])
    assert scores.logprob == pytest.approx(logprob({"messages": [first, reply, *rest]})[-len(scores) :], abs=1e-5)
    assert "".join(columns(scores).text) == f"{SAY}<|im_end|>"
    with pytest.raises(cb.CalibrantError, match="train_detail"):
        logprob({"messages": [first, reply | {"train_detail": []}]})


def test_markup_is_no_bytes_and_a_call_that_the_template_drops_is_left_out():
    thinking = [PLAIN[0], PLAIN[1] | {"reasoning_content": "Hmm."}]
    assert columns(cb.score(model(WITH_CALLS), [{"messages": thinking}])).nbytes.sum() == pytest.approx(
        len("Hmm." + SAY)
    )
    calling = [PLAIN[0], {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "Low"}, PLAIN[1]]
    assert "Vigo" in "".join(columns(cb.score(model(WITH_CALLS), [{"messages": calling}])).text)
    dropped = cb.score(model(), [{"messages": calling}])
    assert "".join(columns(dropped).text) == f"{SAY}<|im_end|>"
    assert only(cb.evaluate(dropped)).source.left_out == {"replies that the template drops": 1}


def test_a_prompt_has_the_whole_context():
    messages = chat("~" * 2200, SAY)
    wanted = tiny.replies_plainly(model().backend.network, tiny.tokenizer(), [{"messages": messages}])
    assert logprob({"messages": messages}) == pytest.approx(wanted, abs=1e-4)


def test_flags_name_the_columns_and_settle_what_is_refused(cli, chat_models):
    def mean(rows, *flags):
        found = cli("evaluate", f"m=hf:{chat_models[0]}", "--data", write_rows("d.jsonl", rows), "--json", *flags).json
        return found["models"]["m"]["losses"]["log"]["raw"]["mean"]

    wanted = mean([{"messages": PLAIN}])
    assert mean([{"ask": ASK, "say": SAY}], "--prompt-column", "ask", "--completion-column", "say") == wanted
    assert mean([{"prompt": ASK, "chosen": OTHER, "rejected": SAY}], "--completion-column", "rejected") == wanted
    assert mean([{"problem": ASK, "solution": SAY, "messages": PLAIN}], "--completion-column", "solution") == wanted
    pairs = [{"prompt": prompt, "chosen": SAY, "rejected": OTHER} for prompt in (f"{ASK}\n", ASK)]
    assert mean(pairs) == mean([{"messages": chat(row["prompt"], SAY)} for row in pairs])
    assert len(cb.score(model(), pairs)) == 2 * len(logprob({"messages": PLAIN}))
    quiz = [{"question": ASK, "choices": [SAY, OTHER], "answer": SAY}]
    Path("quiz.json").write_text(json.dumps(quiz))
    assert "--completion-column answer" in cli("evaluate", f"hf:{chat_models[0]}", "--data", "quiz.json", status=2).err
    assert mean(quiz, "--completion-column", "answer") == wanted
