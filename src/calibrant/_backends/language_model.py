"""`calibrant.hf.LanguageModel`, and the `hf:` sources that stand for one."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Literal

from calibrant._base.errors import CalibrantError, import_optional
from calibrant._base.options import ModelOptions, PathLike, TextProtocol
from calibrant._text.defaults import check_protocol
from calibrant._text.model import TokenModel

if TYPE_CHECKING:
    from torch.nn import Module
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from calibrant._backends.transformers import TransformersBackend


class LanguageModel(TokenModel):
    """A language model for `calibrant.score`, which takes each text or conversation as a document and scores tokens.

    Args:
        model: The hub id or folder of a causal model, an encoder-decoder or an adapter; or a loaded network.
        tokenizer: The tokenizer, which a loaded network needs.
        device: Where the network runs. By default a loaded network stays where it is, and others go onto a CUDA GPU if
            there is one. "auto" spreads those over all devices.
        dtype: The type to load the weights in, by default float32. A loaded network keeps its type, so another is
            refused.
        batch_size: The number of windows in a batch.
        window: The most tokens that the network sees at once. By default it is the context, for plain text up to 2,048.
        stride: How far the window moves on in a longer document, by default half a window.
        start_token: The token that begins every window. "auto" is what the tokenizer puts before a text, or else the
            one that parts documents. With None, a document's first token is not scored.
        temperature: What the logits are divided by.
        trust_remote_code: Whether code from the model's repository may run.
        revision: The branch, tag or commit to load from the hub.
        protocol: "documents" scores each text apart. "joined" and "llama.cpp" join the texts, as the transformers
            guide and `llama-perplexity` do.
        score: Whether to score only the "replies" or "all" of rows with `messages`, or with `prompt` and `completion`.
        chat_template: A Jinja file that takes the place of the model's own chat template.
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
        options = ModelOptions(
            device=device,
            dtype=dtype,
            batch_size=batch_size,
            window=window,
            stride=stride,
            start_token=start_token,
            temperature=temperature,
            trust_remote_code=trust_remote_code,
            revision=revision,
            protocol=protocol,
            score=score,
            chat_template=chat_template,
        )
        backend = _open_backend(model, tokenizer, options)
        backend.load()
        super().__init__(backend, options)


def open_model(source: str, options: ModelOptions) -> LanguageModel:
    """Open an `hf:` source, without loading its weights yet."""
    return LanguageModel.from_backend(_open_backend(source.removeprefix("hf:"), None, options), options)


def _open_backend(
    model: PathLike | Module, tokenizer: PreTrainedTokenizerBase | None, options: ModelOptions
) -> TransformersBackend:
    """Return the back end for a hub id, a folder or a loaded network. Stored weights are not loaded yet."""
    check_protocol(options)
    import_optional("torch", "hf")
    import_optional("transformers", "hf")
    from calibrant._backends.encoder_decoder import Seq2SeqBackend
    from calibrant._backends.loading import StoredModel, is_encoder_decoder, move_to_device
    from calibrant._backends.transformers import TransformersBackend

    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        network = StoredModel.find(name, tokenizer, options)
        tokenizer = network.tokenizer
    else:
        _validate_loaded_network(model, tokenizer, options)
        network = move_to_device(model, options.device)
        name = str(network.name_or_path)
    backend_class = Seq2SeqBackend if is_encoder_decoder(network.config) else TransformersBackend
    return backend_class(name, network, tokenizer)


def _validate_loaded_network(
    network: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, options: ModelOptions
) -> None:
    """Refuse a network that lacks its tokenizer, and options that would convert it or that apply only to loading."""
    from calibrant._backends.loading import refuse_other_tasks

    if not all(hasattr(network, name) for name in ("config", "dtype", "get_input_embeddings")):
        raise CalibrantError(
            f"a {type(network).__name__} is no model of transformers; run it, and give its logits to from_logits"
        )
    refuse_other_tasks(network.config, str(network.name_or_path) or type(network).__name__)
    if tokenizer is None:
        raise CalibrantError("a loaded network needs its tokenizer: LanguageModel(network, tokenizer)")
    if options.dtype not in (None, str(network.dtype).removeprefix("torch.")):
        raise CalibrantError(
            f"a loaded network keeps its type, {network.dtype}; leave out dtype, or convert it with network.to(...)"
        )
    if options.revision or options.device == "auto":
        raise CalibrantError(
            "a revision and the device 'auto' are for loading; give the model's name, or leave them out"
        )
