"""`calibrant.hf.LanguageModel`, and the `hf:` sources that stand for one."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from calibrant._base.errors import CalibrantError, require
from calibrant._base.options import ModelOptions, PathLike, TextProtocol
from calibrant._text.backend import Backend
from calibrant._text.defaults import check_protocol
from calibrant._text.model import TokenModel

if TYPE_CHECKING:
    from torch.nn import Module
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


class LanguageModel(TokenModel):
    """A language model for `calibrant.score`, which takes each text or conversation as a document and scores tokens.

    `model` is a hub id or a folder, of a causal model, an encoder-decoder or an adapter; or it is a loaded network
    together with its `tokenizer`. A loaded network keeps its type, so another `dtype` is refused, and by default its
    device. Others are loaded at `revision` in `dtype`, by default in float32 and onto a CUDA GPU if there is one;
    `device="auto"` spreads them over all devices. Code from a model's repository runs only with `trust_remote_code`.

    `window` is the most tokens that the network sees at once, by default its context length up to 2,048; longer
    documents move on by `stride`, by default half a window. `start_token` begins every window: "auto" is the
    tokenizer's beginning token or else the one that ends a document, and with None a document's first token is not
    scored. Logits are divided by `temperature`. `protocol` may instead join the texts, as the transformers guide or
    `llama-perplexity` does.

    Of rows with `messages`, or with `prompt` and `completion`, only the replies are scored, unless `score="all"`.
    `chat_template` is a Jinja file that takes the place of the model's own.
    """

    def __init__(
        self,
        model: PathLike | Module,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        device: str | None = None,
        dtype: str | None = None,
        batch_size: int | None = None,
        window: int | None = None,
        stride: int | None = None,
        start_token: str | int | None = "auto",
        temperature: float = 1.0,
        trust_remote_code: bool = False,
        revision: str | None = None,
        protocol: TextProtocol = "documents",
        score: Literal["replies", "all"] = "replies",
        chat_template: PathLike | None = None,
    ) -> None:
        running = ModelOptions(device=device, dtype=dtype, trust_remote_code=trust_remote_code, batch_size=batch_size)
        running = replace(running, window=window, stride=stride, start_token=start_token, temperature=temperature)
        running = replace(running, revision=revision, protocol=protocol, score=score, chat_template=chat_template)
        super().__init__(_backend(model, tokenizer, running, now=True), running)


def _backend(
    model: PathLike | Module, tokenizer: PreTrainedTokenizerBase | None, running: ModelOptions, *, now: bool
) -> Backend:
    """Weights that are stored are loaded `now`, or else when they are needed."""
    check_protocol(running)
    require("torch", "hf")
    require("transformers", "hf")
    from calibrant._backends.encoder_decoder import Seq2Seq
    from calibrant._backends.loading import StoredModel, is_encoder_decoder
    from calibrant._backends.transformers import Transformers

    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        found = StoredModel.find(name, tokenizer, running)
        tokenizer = found.tokenizer
    else:
        found = _as_asked(model, tokenizer, running)
        name = str(found.name_or_path)
    backend = (Seq2Seq if is_encoder_decoder(found.config) else Transformers)(name, found, tokenizer)
    if now:
        backend.load()
    return backend


def _as_asked(
    network: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, running: ModelOptions
) -> PreTrainedModel:
    """A network in memory, which is the user's and so is not converted."""
    from calibrant._backends.loading import moved

    if tokenizer is None:
        raise CalibrantError("a loaded network needs its tokenizer: LanguageModel(network, tokenizer)")
    if running.dtype not in (None, str(network.dtype).removeprefix("torch.")):
        raise CalibrantError(
            f"a loaded network keeps its type, {network.dtype}; leave out dtype, or convert it with network.to(...)"
        )
    if running.revision or running.device == "auto":
        raise CalibrantError(
            "a revision and the device 'auto' are for loading; give the model's name, or leave them out"
        )
    return moved(network, running.device)


def open_model(source: str, running: ModelOptions) -> LanguageModel:
    return LanguageModel.from_backend(_backend(source.removeprefix("hf:"), None, running, now=False), running)
