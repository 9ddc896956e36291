"""Every chat template that llama.cpp tests itself with, against a plain loop over what transformers renders."""

import re

import numpy as np
import pytest
from worlds import columns

pytest.importorskip("torch"), pytest.importorskip("transformers")

import tiny
from transformers.utils.chat_template_utils import _compile_jinja_template

import calibrant as cb

pytestmark = pytest.mark.slow
THOUGHT = "Pondering tides."
CALL = {"id": "call12345", "type": "function", "function": {"name": "get_tide", "arguments": {"port": "Vigo"}}}
PARAMETERS = {
    "type": "object",
    "properties": {"port": {"type": "string", "description": "Where."}},
    "required": ["port"],
}
TOOLS = [{"type": "function", "function": {"name": "get_tide", "description": "Looks up.", "parameters": PARAMETERS}}]
CHAT = tiny.chat("Asked once", "First reply.", "Asked twice", "Second reply.")
ROWS = {
    "system": {"messages": [{"role": "system", "content": "Asked to be brief"}, *CHAT]},
    "reasoning": {
        "messages": [CHAT[0], CHAT[1] | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), THOUGHT)]
    },
    "tools": {
        "messages": [
            CHAT[0],
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "name": "get_tide", "tool_call_id": "call12345", "content": "Asked and found"},
            CHAT[3],
        ],
        "tools": TOOLS,
    },
}
MARKUP = re.compile(
    r"<[|｜][^<>\s'\"]+[|｜]>|<\w+\|>|<\|\w+>|\[/?[A-Z_]{3,}]|<(?:start|end)_of_turn>|</?s>|<seed:[be]os>"
)


def render(words, row, messages, *, prompting=False):
    """As transformers renders it, with a call's arguments as text if the template takes them no other way."""

    def apply(messages):
        template = _compile_jinja_template(words.chat_template)
        variables = {"tools": row.get("tools"), "documents": None, **words.special_tokens_map}
        return template.render(messages=messages, add_generation_prompt=prompting, **variables)

    if "message['role'] == 'assistant' and message['content'] is none" in words.chat_template:
        messages = [message | {"content": message["content"] or None} for message in messages]
    as_text = [CALL | {"function": CALL["function"] | {"arguments": '{"port": "Vigo"}'}}]
    textual = [message | {"tool_calls": as_text} if "tool_calls" in message else message for message in messages]
    try:
        text = apply(messages)
        if "{'port': 'Vigo'}" not in text:
            return text
    except Exception:
        pass
    return apply(textual)


def check_reply(network, words, row, at):
    """Return "scored", "dropped" or "refused", once the scores of the reply at `at` have been checked."""
    messages, reply = row["messages"], row["messages"][at]
    masked = [m | {"weight": int(i == at)} if m["role"] == "assistant" else m for i, m in enumerate(messages)]
    try:
        text = render(words, row, messages[: at + 1])
    except Exception:
        text = None
    own = "Vigo" if "tool_calls" in reply else reply["content"]
    try:
        scores = cb.score(cb.hf.LanguageModel(network, words), [row | {"messages": masked}])
    except cb.CalibrantError as error:
        assert text is None or own not in text, str(error)
        assert re.search("chat template|no token to score", str(error))
        return "refused" if text is None else "dropped"
    scored = "".join(columns(scores).text)
    assert own in scored and "Asked" not in scored and "Looks up" not in scored
    assert (THOUGHT in scored) == (THOUGHT in text)

    # The scores are an unbroken stretch of one pass over the text, and over whatever token then comes next.
    prompt = render(words, row, messages[:at], prompting=True)
    start = text.rfind(scored.rstrip()) if scored.rstrip() in text else text.rindex(MARKUP.split(scored)[0] or own)
    if scored not in text:
        start = next(i for i in range(start, -1, -1) if scored.startswith(text[i:]))
        following = messages[at + 1 : at + 2] or CHAT[2:3]
        assert scored[len(text) - start :] in render(words, row, [*messages[: at + 1], *following])[start:]
        text = text[:start] + scored
    assert not text.startswith(prompt) or start + len(scored) - len(scored.lstrip()) >= len(prompt.rstrip())
    wanted = np.array(tiny.plainly(network, words(text, add_special_tokens=False)["input_ids"], 1))
    stretches = np.lib.stride_tricks.sliding_window_view(wanted, len(scores))
    assert np.abs(stretches - scores.logprob).max(axis=1).min() < 1e-3
    return "scored"


def test_each_scores_what_a_plain_loop_does_or_is_refused(peers):
    network = tiny.llama(vocab_size=512, max_position_embeddings=16384, num_hidden_layers=1)
    outcomes = {}
    for path in sorted((peers / "llama-source/models/templates").glob("*.jinja")):
        words = tiny.tokenizer(template := re.sub(r"strftime_now\([^)]*\)", "'2025-01-01'", path.read_text("utf-8")))
        words.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": sorted(set(MARKUP.findall(template)))})
        for kind, row in ROWS.items():
            for at in (i for i, message in enumerate(row["messages"]) if message["role"] == "assistant"):
                try:
                    outcomes[path.stem, kind, at] = check_reply(network, words, row, at)
                except Exception as error:
                    outcomes[path.stem, kind, at] = repr(error)[:300]
    assert not {key: found for key, found in outcomes.items() if found not in ("scored", "dropped", "refused")}
    assert np.mean([found == "scored" for found in outcomes.values()]) > 0.8
