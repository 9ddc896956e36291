"""The back end for Hugging Face's causal language models."""

import copy
import hashlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from calibrant._backends.loading import StoredModel, is_encoder_decoder, silence_this_thread
from calibrant._backends.output_layer import (
    OutputLayer,
    count_virtual_tokens,
    explain_failure,
    find_cache_name,
    get_input_device,
    unwrap_network,
)
from calibrant._backends.prefix_cache import PrefixRunner, Run
from calibrant._base.arrays import Array, Logits
from calibrant._base.errors import CalibrantError
from calibrant._core.provenance import ModelSize
from calibrant._text.backend import (
    NOT_UNICODE,
    Backend,
    ComputeLogits,
    Tokens,
    Vocabulary,
    WeightsFingerprint,
    get_lock,
)
from calibrant._text.templates import render_template

_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_sequence_length", "max_target_positions")


# The keys of a configuration that say where or how it was saved, or that matter only to training and generation.
_INCIDENTAL_KEYS = {
    *("_name_or_path", "transformers_version", "architectures", "dtype", "torch_dtype", "use_cache", "pad_token_id"),
    *("base_model_name_or_path", "revision", "peft_version", "inference_mode", "auto_mapping", "init_lora_weights"),
}


def _drop_incidental(value: object) -> object:
    """Return a configuration as JSON, without what does not change the logits."""
    if isinstance(value, dict):
        return {str(key): _drop_incidental(entry) for key, entry in value.items() if key not in _INCIDENTAL_KEYS}
    if isinstance(value, list | tuple | set):
        return [_drop_incidental(entry) for entry in (sorted(value) if isinstance(value, set) else value)]
    return value if isinstance(value, str | int | float | None) else str(value)


def _count_bytes(tensor: object) -> int:
    """Return the bytes of a tensor's values, or of the tensors that it wraps, as a quantised one does."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(_count_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    if isinstance(tensor, tuple):
        return sum(map(_count_bytes, tensor))
    return tensor.numel() * tensor.element_size() if isinstance(tensor, torch.Tensor) else 0


class TransformersBackend(Backend):
    """A transformers network with its tokenizer. The weights of a `StoredModel` are loaded when first needed."""

    def __init__(self, name: str, model: StoredModel | PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.name = name
        self.source = "hf:" + (os.path.abspath(name) if os.path.isdir(name) else name)
        self.tokenizer = tokenizer
        self.config = model.config if is_encoder_decoder(model.config) else model.config.get_text_config()
        self._model = model
        self._stored = model if isinstance(model, StoredModel) else None
        if isinstance(model, StoredModel):
            n_virtual = getattr(model.adapter_config, "num_virtual_tokens", 0)
        else:
            n_virtual = count_virtual_tokens(model)
        lengths = (getattr(self.config, key, None) for key in _CONTEXT_KEYS)
        self.context = next((length for length in lengths if length), math.inf) - n_virtual

    # The tokenizer

    @cached_property
    def _is_mistral_tokenizer(self) -> bool:
        """Whether the tokenizer is one of Mistral's own, which never read control tokens and take no options."""
        return type(self.tokenizer).__name__.startswith("MistralCommon")

    @cached_property
    def _unknown_id(self) -> int | None:
        """The id of the unknown token, or None. GPT-2's is only its end token, as its vocabulary lacks nothing."""
        token_id: int | None = self.tokenizer.unk_token_id
        return None if self.tokenizer.unk_token == "<|endoftext|>" else token_id

    def vocabulary(self) -> Vocabulary:
        """Return the vocabulary. Until the network is loaded, its size is an upper bound."""
        if isinstance(self._model, StoredModel):
            return self._build_vocabulary(max(getattr(self.config, "vocab_size", 0), len(self.tokenizer)))
        with explain_failure(self.name):
            return self._build_vocabulary(self.network.get_input_embeddings().weight.shape[0])

    def _build_vocabulary(self, size: int) -> Vocabulary:
        tokenizer = self.tokenizer
        added = {} if self._is_mistral_tokenizer else tokenizer.added_tokens_decoder
        # A mark such as `!` that was made the padding token is still text.
        controls = frozenset(index for index, token in added.items() if token.special and len(token.content) > 2)
        beginning = tokenizer.bos_token_id
        end = tokenizer.eos_token_id
        config_beginning = getattr(self.config, "bos_token_id", None)
        with get_lock(tokenizer):
            marked, bare = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (True, False))
        return Vocabulary(
            size=size,
            beginning=beginning,
            end=end,
            controls=controls - {self._unknown_id},
            prepended=marked[0] if marked[:1] != bare[:1] else None,
            separator=config_beginning if config_beginning in controls and config_beginning != end else None,
        )

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self.tokenizer.get_vocab().get(token)
        return token_id

    def spellings(self) -> list[str]:
        by_id = {index: token for token, index in self.tokenizer.get_vocab().items()}
        return [by_id.get(index, "") for index in range(max(by_id) + 1)]

    def encode(self, texts: list[str]) -> list[Tokens]:
        return self._tokenize(texts, add_special_tokens=False, split_special_tokens=True)

    def encode_with_controls(self, texts: list[str]) -> list[Tokens]:
        return self._tokenize(texts, add_special_tokens=False, split_special_tokens=False)

    def _tokenize(self, texts: list[str], *, side: str = "text", **keywords: bool) -> list[Tokens]:
        """Call the tokenizer with these keywords. `side` is "text_target" for what a decoder is to predict."""
        if not texts:
            return []
        if self._is_mistral_tokenizer:
            has_offsets = False
            keywords = {"add_special_tokens": False}
        else:
            has_offsets = getattr(self.tokenizer, "is_fast", False)
            keywords["return_offsets_mapping"] = has_offsets
        try:
            with get_lock(self.tokenizer):  # A call changes its state.
                encoded = self.tokenizer(**{side: texts}, verbose=False, **keywords)
        except (TypeError, UnicodeError) as error:
            raise CalibrantError(NOT_UNICODE) from error
        if not has_offsets:
            return [Tokens(ids, None) for ids in encoded["input_ids"]]
        rows = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        return [Tokens(ids, [end for _, end in offsets]) for ids, offsets in rows]

    def decode(self, sequences: list[list[int]]) -> list[str]:
        without_unknown = ([token for token in ids if token != self._unknown_id] for ids in sequences)
        return [self.tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in without_unknown]

    def chat_template(self) -> str | None:
        """Return the tokenizer's chat template or, if it has several by name, all of them joined."""
        template = None if self._is_mistral_tokenizer else self.tokenizer.chat_template
        return "".join(template.values()) if isinstance(template, dict) else template

    def render(self, template: str | None, variables: Mapping[str, Any]) -> str:
        if self._is_mistral_tokenizer:
            raise CalibrantError(
                "mistral-common's tokenizer takes no template; give a copy of the model that has a tokenizer.json"
            )
        template = self.tokenizer.get_chat_template(template, variables.get("tools"))
        # transformers would give it today's date, so that scores changed daily, and would drop a content of None.
        if "strftime_now" in template or any(message["content"] is None for message in variables["messages"]):
            return render_template(template, {**self.tokenizer.special_tokens_map, **variables})
        others = {name: value for name, value in variables.items() if name != "messages"}
        return str(
            self.tokenizer.apply_chat_template(variables["messages"], chat_template=template, tokenize=False, **others)
        )

    # The network

    def load(self) -> None:
        """Load the weights, unless they are in memory already."""
        with get_lock(self):
            if isinstance(self._model, StoredModel):
                self._model = self._model.load()

    @property
    def network(self) -> PreTrainedModel:
        self.load()
        return self._model

    @cached_property
    def _checksum(self) -> str:
        """A checksum of the vocabulary, and of evenly spaced values from every tensor."""
        checksum = hashlib.blake2b(repr(sorted(self.tokenizer.get_vocab().items())).encode(), digest_size=8)
        for tensor in self.network.state_dict().values():
            if isinstance(tensor, torch.Tensor) and tensor.numel() and not tensor.is_meta:
                is_packed = type(tensor) not in (torch.Tensor, torch.nn.Parameter) and hasattr(tensor, "dequantize")
                flat = (tensor.dequantize() if is_packed or tensor.is_quantized else tensor).detach().reshape(-1)
                odd_step = max(len(flat) // 4096, 1) | 1  # An even one could keep to a few columns of a matrix.
                checksum.update(flat[::odd_step].cpu().double().numpy().tobytes())
        return checksum.hexdigest()

    def weights(self) -> WeightsFingerprint:
        return WeightsFingerprint(self._checksum, str(self.network.dtype).removeprefix("torch."), self._size)

    @cached_property
    def _size(self) -> ModelSize:
        """The size of the weights as they are run, with any scales of a quantisation. Tied ones count once."""
        tensors = {id(tensor): tensor for tensor in self.network.state_dict(keep_vars=True).values()}
        size = sum(map(_count_bytes, tensors.values()))
        is_packed = any(isinstance(tensor, tuple) for tensor in tensors.values())
        if not is_packed and getattr(self.network.config, "quantization_config", None) is None:
            return ModelSize(size, 8 * size / self.network.num_parameters())
        # Packed tensors do not say how many weights they hold, so those of an empty copy are counted.
        inner = unwrap_network(self.network)
        with (
            suppress(Exception),
            torch.device("meta"),
            silence_this_thread(),
        ):  # Each architecture raises its own kinds.
            return ModelSize(size, 8 * size / type(inner)(copy.deepcopy(inner.config)).num_parameters())
        return ModelSize(size)

    def configuration(self) -> object:
        """Return the configurations of the network and of any adapter, and the tokenizer's steps."""
        adapters = (
            list(getattr(self._model, "peft_config", {}).values())
            if self._stored is None
            else [self._stored.adapter_config]
        )
        config = (self._stored or self._model).config
        core = getattr(self.tokenizer, "backend_tokenizer", None)
        steps = (getattr(core, name, None) for name in ("normalizer", "pre_tokenizer"))
        described = [config.to_diff_dict(), *(adapter.to_dict() for adapter in adapters if adapter is not None)]
        return [_drop_incidental(described), [step.__getstate__().decode() for step in steps if step is not None]]

    def list_warnings(self) -> tuple[str, ...]:
        self.load()
        return () if self._stored is None else tuple(dict.fromkeys(self._stored.warnings))

    def accelerated(self) -> bool:
        if isinstance(self._model, StoredModel):
            return self._model.is_accelerated()
        return any(weight.device.type not in ("cpu", "meta") for weight in self.network.parameters())

    @contextmanager
    def running(self, window: int) -> Iterator[None]:
        """Turn off dropout and gradients, and afterwards leave a network that is being trained as it was."""
        with get_lock(self.network):
            modes = [(module, module.training) for module in self.network.modules()]
            self.network.eval()
            try:
                with torch.no_grad(), silence_this_thread():
                    yield
            except torch.OutOfMemoryError as error:
                raise CalibrantError("the device ran out of memory; lower the batch size or the window") from error
            finally:
                for module, training in modes:
                    module.training = training

    @cached_property
    def _output_layer(self) -> OutputLayer:
        with explain_failure(self.name):
            return OutputLayer(self.network, self.name)

    def batch_matters(self, window: int) -> bool:
        return self._output_layer.batch_matters or self._switches_rope(window)

    def _switches_rope(self, window: int) -> bool:
        """Return whether LongRoPE may change frequencies for a whole batch, as it does past the original context."""
        rope = getattr(self.config, "rope_parameters", None) or getattr(self.config, "rope_scaling", None) or {}
        key = "original_max_position_embeddings"
        original_context = rope.get(key) or getattr(self.config, key, None) or 0
        return bool(rope.get("rope_type", rope.get("type")) == "longrope" and window > original_context)

    def batch_tokens(self) -> int:
        return 8192 if self.accelerated() and self._output_layer.is_chunked else 1024

    def logits(self, tokens: Array, wanted: Array) -> Iterator[Logits]:
        return self._compute_logits(self._output_layer, tokens, wanted)

    def _compute_logits(self, run: Run, tokens: Array, wanted: Array) -> Iterator[Logits]:
        with explain_failure(self.name):
            yield from run(torch.from_numpy(tokens), torch.from_numpy(wanted))

    @cached_property
    def _prefix_runner(self) -> PrefixRunner:
        return PrefixRunner(self.network, self._output_layer)

    def shares_prefixes(self) -> bool:
        return not is_encoder_decoder(self.config) and self._prefix_runner.works

    def run_prefixes(self, prefixes: list[Array]) -> Iterator[ComputeLogits]:
        with explain_failure(self.name):
            for run in self._prefix_runner.run(prefixes):
                yield partial(self._compute_logits, run)

    def decoder(self) -> Callable[[Array], Logits]:
        return self._make_cached_decoder() if self._has_cache else super().decoder()

    @cached_property
    def _has_cache(self) -> bool:
        """Whether the network can decode with the usual cache of keys and values, which a recurrent one lacks."""
        try:
            step = self._make_cached_decoder()
            for _ in range(2):  # The second step uses the cache that the first made.
                step(np.zeros(1, np.int64))
        except CalibrantError:
            return False
        return not count_virtual_tokens(self.network)

    def _make_cached_decoder(self) -> Callable[[Array], Logits]:
        """Return a function as `decoder` does, which keeps the network's cache and so runs only the new tokens."""
        cache_key = find_cache_name(self.network)
        cache = None

        def step(last_tokens: Array) -> Logits:
            nonlocal cache
            tokens = torch.from_numpy(last_tokens[:, None]).to(get_input_device(self.network))
            with explain_failure(self.name):
                output = self.network(input_ids=tokens, use_cache=True, **{cache_key: cache})
                cache = output[cache_key]
            logits: torch.Tensor = output.logits[:, -1]
            return logits

        return step
