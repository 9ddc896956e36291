"""The layouts of rows that trainers take: conversations, completions, instruction pairs and preference pairs."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.fields import CLASS, factorise_field, fields_from_records, is_plain_category
from calibrant._text.messages import Message, parse_json, parse_message
from calibrant._text.rows import Completion, Conversation, Instruction, Row
from calibrant._text.templates import common_prefix_length

MESSAGE_FIELDS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input", "inputs")
_CONTINUATIONS = ("completion", "canonical_solution")  # These go on from a `prompt`, as in TRL and HumanEval.
_ANSWERS = ("answer", "answers")  # These may list several that are right, as in SQuAD.
_REPLIES = (*_CONTINUATIONS, "chosen", "response", "output", "solution", *_ANSWERS, "targets", "target")
_RIVALS = {"chosen": "rejected", "rejected": "chosen"}
_TURN_KEYS = (("input", "output"), ("human", "assistant"), ("user", "assistant"))  # of an exchange in one object
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")  # in Anthropic's transcripts
_DETAILS = ("input", "context")  # These follow an instruction or a question, as in Alpaca and Dolly.
_OTHER_FIELDS = ("system", "system_prompt", "history", "tools", "chat_template_kwargs", "image", "images")
ROW_FIELDS = (*MESSAGE_FIELDS, *_PROMPTS, *_REPLIES, "rejected", *_OTHER_FIELDS)
_MAX_MESSAGES = 2000  # each reply is rendered with all that is before it
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[?\s*{\s*["'].*["']?(role|from)["']\s*:""", re.DOTALL)


class RowLayout(NamedTuple):
    """The fields of a row that hold each part of what a model is given."""

    prompt: str | None  # text, or the messages that come before the reply
    reply: str  # text, one message or several, which may be a whole conversation
    details: tuple[str, ...] = ()
    others: Mapping[str, str] = {}  # by their names in `_OTHER_FIELDS`, and as "rival" the other reply of a pair
    goes_on: bool = False  # whether a reply that is text goes on from its prompt, and is no turn of chat

    @property
    def fields(self) -> list[str]:
        return [*filter(None, [self.prompt]), self.reply, *self.details, *self.others.values()]


def holds_messages(cell: object) -> bool:
    """Return whether a cell is a chat message or a list of them, or the JSON of either."""
    if isinstance(cell, list | tuple | np.ndarray):
        return len(cell) > 0 and holds_messages(cell[0]) and not isinstance(cell[0], str)
    if isinstance(cell, str):
        return (bool(_MESSAGES_AS_TEXT.match(cell)) and cell.lstrip().startswith("[")) or _is_one_message(cell)
    return isinstance(cell, Mapping) and bool({"role", "from"} & cell.keys())


def _is_one_message(text: str) -> bool:
    has_keys = all(re.search(f'"({keys})"\\s*:', text) for keys in ("role|from", "content|value"))
    return text.startswith("{") and text.endswith("}") and has_keys


def _is_transcript(cell: object) -> bool:
    return isinstance(cell, str) and cell.lstrip().startswith("Human:") and "\n\nAssistant:" in cell


def _awaits_reply(cell: object) -> bool:
    """Return whether a cell holds messages that end with another than the assistant's."""
    with suppress(CalibrantError, IndexError):  # A fault is reported when its row is read.
        return bool(_parse_messages(cell, "messages")[-1][0]["role"] != "assistant")
    return False


def choose_layout(row: Mapping[str, object], prompt: str | None = None, reply: str | None = None) -> RowLayout | None:
    """Return the layout of rows like this one, or None if they are plain texts. The user may name either field."""
    by_name = {re.sub(r"\W+", "_", str(name).strip().lower()): name for name in row}
    others = {name: by_name[name] for name in _OTHER_FIELDS if name in by_name}

    def find(usual: tuple[str, ...], excluded: str | None = None) -> str | None:
        return next((by_name[name] for name in usual if by_name.get(name, excluded) != excluded), None)

    if prompt is not None and prompt == reply:
        raise CalibrantError(f"{quote(prompt)} cannot be the reply to itself; name two columns")
    messages = find(MESSAGE_FIELDS, reply)
    if messages is not None and prompt is None and _may_be_messages(row[messages]):
        reply = reply or (find(_REPLIES) if _awaits_reply(row[messages]) else None)
        return RowLayout(messages, reply, (), others) if reply else RowLayout(find(("prompt",)), messages, (), others)
    is_named = bool(prompt or reply)
    reply = reply or find(_REPLIES, prompt)
    if prompt is None:
        prompt, instruction = find(_PROMPTS, reply), find(("instruction", "question"), reply)
        if (
            reply
            and prompt
            and instruction
            and all(str(row[name]) in str(row[prompt]) for name in (instruction, reply))
        ):
            prompt = instruction  # The prompt is the whole example, as a trainer formatted it.
    if reply is None or (prompt is None and not holds_messages(row[reply]) and not _is_transcript(row[reply])):
        if is_named:
            raise CalibrantError(
                "a prompt goes with its reply; name both, with --prompt-column and --completion-column"
            )
        return None
    prompt_name, reply_name = str(prompt).lower(), reply.lower()
    if not is_named and not holds_messages(row[reply]) and reply_name not in _CONTINUATIONS:
        if not isinstance(row[reply], str | None) and "text" in by_name:
            return None  # It is a label.
        text = row.get(by_name.get("text", ""))
        if (isinstance(text, str) and str(row[reply]).strip() not in text) or {"choices", "options"} & by_name.keys():
            raise CalibrantError(
                f"{quote(reply)} may be the reply to {quote(prompt)} alone, or to more; pass --completion-column "
                f"{reply} if it is, or --text-column for a column of plain text"
            )
    if prompt_name == "prompt" and reply_name in _CONTINUATIONS:
        return RowLayout(prompt, reply, (), others, goes_on=True)
    details = tuple(by_name[name] for name in _DETAILS if name in by_name and by_name[name] not in (prompt, reply))
    if reply_name not in _RIVALS:
        return RowLayout(prompt, reply, details, others)
    # As in TRL, a preferred text goes on from its prompt if a space joins the two.
    is_joined = str(row.get(prompt or ""))[-1:].isspace() or str(row[reply])[:1].isspace()
    goes_on = prompt_name == "prompt" and is_joined and not others.keys() & {"system", "system_prompt"}
    rival = {"rival": by_name[_RIVALS[reply_name]]} if _RIVALS[reply_name] in by_name else {}
    return RowLayout(prompt, reply, details, others | rival, goes_on)


def _may_be_messages(cell: object) -> bool:
    """Return whether a cell under the name of a conversation is neither plain text nor a label."""
    return bool(re.match(r"\s*\[\s*{", cell)) if isinstance(cell, str) else not isinstance(cell, int)


def parse_row(row: Mapping[str, object], layout: RowLayout) -> Completion | Conversation:
    """Return a row as a completion or a conversation. Errors read "has ...", as the caller adds the row's name."""
    given = {name: row[field] for name, field in layout.others.items() if not _is_empty(row.get(field))}
    if given.keys() & {"image", "images"}:
        raise CalibrantError("has images, which the model would not see; only text can be scored")
    prompt, reply = (_as_text(row.get(field or "")) for field in (layout.prompt, layout.reply))
    if layout.reply.lower() in _ANSWERS and reply is not None and not holds_messages(reply):
        reply = _choose_answer(reply, layout.reply)
    is_transcript = prompt is None and _is_transcript(reply)
    is_conversation = is_transcript or holds_messages(reply) or not isinstance(reply, str)
    is_conversation |= layout.reply.lower() in MESSAGE_FIELDS
    if reply is None or (prompt is None and not is_conversation):
        raise CalibrantError("has no `messages`, nor both a prompt and its reply; fill it in or remove it")
    is_text = (
        isinstance(prompt, str) and not holds_messages(prompt) and str(layout.prompt).lower() not in MESSAGE_FIELDS
    )
    if is_text:
        details = (_as_text(row.get(field)) for field in layout.details)
        prompt = "\n".join([str(prompt), *(str(text) for text in details if not _is_empty(text))])

    are_texts = is_text and not is_conversation
    if are_texts and layout.goes_on:
        if given.keys() & {"system", "system_prompt"}:
            raise CalibrantError(
                "has a `system`, for which a plain prompt has no place; put it into the prompt, or give `messages`"
            )
        return Completion(str(prompt), str(reply))

    turns = _parse_messages(reply if is_conversation else {"role": "assistant", "content": reply}, layout.reply)
    if is_conversation and "rival" in given:  # What both sides of a pair share is their prompt.
        shared = common_prefix_length(turns[:-1], _parse_messages(given["rival"], layout.others["rival"]))
        turns = [(message, is_scored and index >= shared) for index, (message, is_scored) in enumerate(turns)]
    context: list[Message] = []
    # Messages that do not open with the assistant's reply are a whole conversation, which has its own question.
    if prompt is not None and turns and turns[0][0]["role"] == "assistant":
        earlier = _parse_messages({"role": "user", "content": prompt} if is_text else prompt, str(layout.prompt))
        context = [message for message, _ in earlier]
        if str(layout.prompt).lower() in MESSAGE_FIELDS and context and context[-1]["role"] == "assistant":
            context.pop()  # The conversation has its own reply, in whose place this one comes.
    return _build_conversation(Instruction if are_texts or is_transcript else Conversation, context, turns, given)


def _choose_answer(cell: object, name: str) -> str:
    """Return an answer or, of several that are right, the first, which is the one that trainers take."""
    if isinstance(cell, str) and not re.match(r"""\s*(\[\s*["']|{\s*["'](text|answer_start)["'])""", cell):
        return cell
    answers = parse_json(cell, name, (list, dict))
    answers = answers.get("text") if isinstance(answers, dict) else answers
    first = next(iter(answers), None) if isinstance(answers, list) else answers
    first = first.get("text") if isinstance(first, dict) else first
    if not isinstance(first, str):
        raise CalibrantError(f"has no text in its `{name}`; fill it in or remove the row")
    return first


def _is_empty(value: object) -> bool:
    """Return whether a value is missing, empty text, an empty list, or an empty list as a CSV file writes it."""
    return value is None or (isinstance(value, float) and np.isnan(value)) or str(value) in ("", "[]")


def _as_text(value: object) -> object:
    """Return an answer such as 42 as text, and NaN as None. A float or a boolean has several spellings."""
    if isinstance(value, float) and np.isnan(value):
        return None
    if isinstance(value, bool | float):
        raise CalibrantError("has a number or a boolean as its prompt or completion; give it as text")
    return str(value) if isinstance(value, int) else value


def _parse_messages(value: object, name: str) -> list[tuple[Message, bool]]:
    """Return one message or a list of them, or the JSON of either, each with whether it may be scored."""
    if _is_transcript(value):
        _, *parts = _SPEAKER.split(str(value))
        value = [{"role": role, "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]
    parsed = parse_json(value, name, (list, dict))
    entries = parsed if isinstance(parsed, list) else [parsed]
    return [parse_message(message) for entry in entries for message in _split_exchange(entry)]


def _split_exchange(entry: object) -> list[object]:
    """Return the two messages of an object that holds a question and its answer, and any other entry as it is."""
    for question, answer in _TURN_KEYS:
        if isinstance(entry, dict) and entry.keys() == {question, answer}:
            return [{"role": "user", "content": entry[question]}, {"role": "assistant", "content": entry[answer]}]
    return [entry]


def _build_conversation(
    kind: type[Conversation], context: list[Message], turns: list[tuple[Message, bool]], fields: Mapping[str, Any]
) -> Conversation:
    """Return the conversation in which the assistant's messages among `turns` are scored, and none of `context`."""
    history = parse_json(fields.get("history", []), "history", list) if kind is Instruction else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise CalibrantError("has a `history` that is not pairs of an instruction and its answer; give `messages`")
    earlier = [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    messages = [*earlier, *context, *(message for message, _ in turns)]
    system = fields.get("system", fields.get("system_prompt"))
    if isinstance(system, str) and all(message["role"] != "system" for message in messages):
        messages.insert(0, {"role": "system", "content": system})
    if len(messages) > _MAX_MESSAGES:
        raise CalibrantError(f"has more than the limit of {_MAX_MESSAGES:,} messages; split it")
    numbered = enumerate(turns, len(messages) - len(turns))
    replies = [index for index, (message, is_scored) in numbered if is_scored and message["role"] == "assistant"]
    variables = parse_json(fields.get("chat_template_kwargs", {}), "chat_template_kwargs", dict)
    if tools := parse_json(fields.get("tools", []), "tools", list):
        variables["tools"] = tools
    return kind(messages, replies, variables)


def parse_rows(outcomes: Array) -> list[Row]:
    """Return the rows that a user gives in Python."""
    given = [{"messages": row} if isinstance(row, tuple) and holds_messages(row) else row for row in outcomes]
    layouts: dict[int, RowLayout] = {}
    rows: list[Row] = []
    try:
        for index, row in enumerate(given):
            cells = {name: cell for name, cell in row.items() if cell is not None} if isinstance(row, Mapping) else {}
            if cells and (layout := choose_layout(cells)):
                layouts[index] = layout
        pairs_go_on = all(layout.goes_on for layout in layouts.values() if layout.reply.lower() in _RIVALS)
        for index, row in enumerate(given):
            if layout := layouts.get(index):
                row = parse_row(
                    row, layout._replace(goes_on=pairs_go_on) if layout.reply.lower() in _RIVALS else layout
                )
            row = row.get("text", row) if isinstance(row, Mapping) else row
            if not isinstance(row, Row):
                raise CalibrantError(
                    f"is {quote(row)}; a language model scores strings, or dictionaries with `messages`, or with "
                    "`prompt` and `completion`"
                )
            rows.append(row)
    except CalibrantError as error:
        raise CalibrantError(f"outcomes[{index}] {error}") from None
    return rows


def extract_slice_fields(outcomes: Array) -> dict[str, Array]:
    """Return the other fields of rows that are dictionaries, where they are plain categories."""

    def other_fields(row: object) -> dict[str, object]:
        if not isinstance(row, Mapping):
            return {}
        return {key: value for key, value in row.items() if key not in (*ROW_FIELDS, "text", CLASS)}

    columns = {
        name: factorise_field(values, name) for name, values in fields_from_records(map(other_fields, outcomes)).items()
    }
    return {
        name: column.column()
        for name, column in columns.items()
        if is_plain_category(name, column.values, len(outcomes))
    }
