"""The part of a back end that a transformers tokenizer provides."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from calibrant._base.errors import CalibrantError
from calibrant._text.backend import NOT_UNICODE, Backend, Tokens, Vocabulary
from calibrant._text.templates import rendered


class Tokenizing(Backend):
    tokenizer: PreTrainedTokenizerBase
    config: PreTrainedConfig  # of the part for text

    @cached_property
    def _is_mistrals(self) -> bool:
        """Mistral's own tokenizers never read control tokens in text, and take no options."""
        return type(self.tokenizer).__name__.startswith("MistralCommon")

    def vocabulary(self) -> Vocabulary:
        """Until the network is loaded, its size is a bound."""
        tokenizer = self.tokenizer
        added = {} if self._is_mistrals else tokenizer.added_tokens_decoder
        # A mark such as `!` that was made the padding token is still text.
        controls = frozenset(index for index, token in added.items() if token.special and len(token.content) > 2)
        named = getattr(self.config, "bos_token_id", None)
        beginning, end = tokenizer.bos_token_id, tokenizer.eos_token_id
        return Vocabulary(
            size=max(getattr(self.config, "vocab_size", 0), len(tokenizer)),
            beginning=beginning,
            end=end,
            controls=controls - {self._unknown},
            adds_beginning=beginning is not None and tokenizer("a")["input_ids"][:1] == [beginning],
            separator=named if named in controls and named != end else None,
        )

    @cached_property
    def _unknown(self) -> int | None:
        """The token for what the vocabulary lacks. GPT-2 lacks nothing, and only names its end token so."""
        unknown: int | None = self.tokenizer.unk_token_id
        return None if self.tokenizer.unk_token == "<|endoftext|>" else unknown

    def token_id(self, token: str) -> int | None:
        found: int | None = self.tokenizer.get_vocab().get(token)
        return found

    def spellings(self) -> list[str]:
        known = {index: token for token, index in self.tokenizer.get_vocab().items()}
        return [known.get(index, "") for index in range(max(known) + 1)]

    def encode(self, texts: list[str]) -> list[Tokens]:
        return self.tokenize(texts, add_special_tokens=False, split_special_tokens=True)

    def encode_with_controls(self, texts: list[str]) -> list[Tokens]:
        return self.tokenize(texts, add_special_tokens=False, split_special_tokens=False)

    def tokenize(self, texts: list[str], *, side: str = "text", **options: bool) -> list[Tokens]:
        """`side` is `text_target` for what a decoder is to predict."""
        if not texts:
            return []
        fast = getattr(self.tokenizer, "is_fast", False) and not self._is_mistrals
        options = {"add_special_tokens": False} if self._is_mistrals else options | {"return_offsets_mapping": fast}
        try:
            coded = self.tokenizer(**{side: texts}, verbose=False, **options)
        except (TypeError, UnicodeError) as error:
            raise CalibrantError(NOT_UNICODE) from error
        if not fast:
            return [Tokens(ids, None) for ids in coded["input_ids"]]
        rows = zip(coded["input_ids"], coded["offset_mapping"], strict=True)
        return [Tokens(ids, [end for _, end in offsets]) for ids, offsets in rows]

    def decode(self, sequences: list[list[int]]) -> list[str]:
        known = ([token for token in ids if token != self._unknown] for ids in sequences)
        return [self.tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in known]

    def chat_template(self) -> str | None:
        found = None if self._is_mistrals else self.tokenizer.chat_template
        return "".join(found.values()) if isinstance(found, dict) else found

    def render(self, template: str | None, variables: Mapping[str, Any]) -> str:
        if self._is_mistrals:
            raise CalibrantError("Mistral's own tokenizers take no template; use one with a tokenizer.json")
        template = self.tokenizer.get_chat_template(template, variables.get("tools"))
        if "strftime_now" in template:  # to which transformers would give today's date
            return rendered(template, {**self.tokenizer.special_tokens_map, **variables})
        rest = {name: value for name, value in variables.items() if name != "messages"}
        return str(
            self.tokenizer.apply_chat_template(variables["messages"], chat_template=template, tokenize=False, **rest)
        )
