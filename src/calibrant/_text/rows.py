"""What a language model is given: a text, a prompt with its completion, or a conversation."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, TypeAlias

from calibrant._text.messages import Message
from calibrant._text.templates import common_prefix_length


@dataclass(frozen=True)
class Completion:
    """A prompt and its completion, as plain text. Its length is in characters."""

    prompt: str
    completion: str

    def __len__(self) -> int:
        return len(self.prompt) + len(self.completion)

    def __str__(self) -> str:
        """Return all that it holds, for checksums."""
        return json.dumps([self.prompt, self.completion])


@dataclass(frozen=True, eq=False)
class Conversation:
    """Messages for a chat template. Its length is roughly in characters."""

    messages: list[Message]
    replies: list[int]  # the indices of the messages that are scored
    variables: dict[str, Any] = field(default_factory=dict)  # for the template: tools, and its own options

    def __len__(self) -> int:
        return sum(len(message["content"]) + 1 for message in self.messages)

    def __str__(self) -> str:
        """Return all that it holds, for checksums."""
        return json.dumps([self.messages, self.replies, self.variables], sort_keys=True, default=str)


@dataclass(frozen=True, eq=False)
class Instruction(Conversation):
    """An instruction with its answer, which is one turn of chat for a model that has a template."""

    def as_completion(self) -> Completion:
        """Return it as plain text, with a blank line after each message but the answer."""
        *earlier, answer = (message["content"] for message in self.messages)
        return Completion("".join(f"{text}\n\n" for text in earlier), answer)


Row: TypeAlias = str | Completion | Conversation


def count_repeated_context(rows: Sequence[object]) -> list[int]:
    """Return the characters at the start of each row's prompt that the row before it has too."""

    def get_context(row: object) -> str:
        if isinstance(row, Conversation) and row.replies:
            return "\n".join(message["content"] for message in row.messages[: row.replies[0]])
        return row.prompt if isinstance(row, Completion) else ""

    return [common_prefix_length(before, context) for before, context in pairwise(["", *map(get_context, rows)])]


def leading_text(row: Row) -> str:
    """Return the text by which a user would recognise a row: for a conversation, what follows the system prompt."""
    if isinstance(row, Conversation):
        return next((str(message["content"]) for message in row.messages if message["role"] != "system"), "")
    return row if isinstance(row, str) else row.prompt + row.completion
