"""Hugging Face language models. Needs the `hf` extra."""

from calibrant._base.errors import import_optional

import_optional("torch", "hf")
import_optional("transformers", "hf")

from calibrant._backends.language_model import LanguageModel  # noqa: E402
from calibrant._text.first_tokens import FirstTokens  # noqa: E402
from calibrant.hf._generation import LogitMapProcessor  # noqa: E402
from calibrant.hf._training import AuditCallback, use_loss  # noqa: E402

__all__ = ["AuditCallback", "FirstTokens", "LanguageModel", "LogitMapProcessor", "use_loss"]
