"""The back end for Hugging Face's causal language models."""

import hashlib
import inspect
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from calibrant._backends.loading import StoredModel, is_encoder_decoder, quiet
from calibrant._backends.output_layer import OutputLayer, explained, input_device, virtual_tokens
from calibrant._backends.tokenizer import Tokenizing
from calibrant._base.arrays import Array, Logits
from calibrant._base.errors import CalibrantError
from calibrant._text.backend import Vocabulary, Weights

_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_sequence_length", "max_target_positions")


class Transformers(Tokenizing):
    def __init__(self, name: str, model: StoredModel | PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.name, self.source = name, "hf:" + (os.path.abspath(name) if os.path.isdir(name) else name)
        self._model, self.tokenizer = model, tokenizer
        self.config = model.config if is_encoder_decoder(model.config) else model.config.get_text_config()
        stored = isinstance(model, StoredModel)
        virtual = getattr(model.adapter, "num_virtual_tokens", 0) if stored else virtual_tokens(model)
        lengths = (getattr(self.config, key, None) for key in _CONTEXT_NAMES)
        self.context = next((length for length in lengths if length), math.inf) - virtual

    def load(self) -> None:
        if isinstance(self._model, StoredModel):
            self._model = self._model.load()

    @property
    def network(self) -> PreTrainedModel:
        self.load()
        return self._model

    def vocabulary(self) -> Vocabulary:
        if isinstance(self._model, StoredModel):
            return super().vocabulary()
        with explained(self.name):
            return super().vocabulary()._replace(size=self.network.get_input_embeddings().weight.shape[0])

    @cached_property
    def _checksum(self) -> str:
        """Of the vocabulary, and of a spread of values from every tensor."""
        checksum = hashlib.blake2b(repr(sorted(self.tokenizer.get_vocab().items())).encode(), digest_size=8)
        for tensor in self.network.state_dict().values():
            if isinstance(tensor, torch.Tensor) and tensor.numel() and not tensor.is_meta:
                flat = tensor.detach().reshape(-1)
                checksum.update(flat[:: max(len(flat) // 4096, 1) | 1].cpu().double().numpy().tobytes())
        return checksum.hexdigest()

    def weights(self) -> Weights:
        return Weights(self._checksum, str(self.network.dtype).removeprefix("torch."))

    def accelerated(self) -> bool:
        if isinstance(self._model, StoredModel):
            return self._model.is_accelerated()
        return any(weight.device.type not in ("cpu", "meta") for weight in self.network.parameters())

    @contextmanager
    def running(self, window: int) -> Iterator[None]:
        """Without dropout or gradients, leaving a network that is being trained as it was."""
        modes = [(module, module.training) for module in self.network.modules()]
        self.network.eval()
        try:
            with torch.no_grad(), quiet():
                yield
        except torch.OutOfMemoryError as error:
            raise CalibrantError("the device ran out of memory; lower the batch size or the window") from error
        finally:
            for module, training in modes:
                module.training = training

    @cached_property
    def _output(self) -> OutputLayer:
        with explained(self.name):
            return OutputLayer(self.network, self.name)

    def batch_matters(self, window: int) -> bool:
        # LongRoPE turns to other frequencies for the whole batch once its width passes the original context.
        rope = getattr(self.config, "rope_parameters", None) or getattr(self.config, "rope_scaling", None) or {}
        key = "original_max_position_embeddings"
        original = rope.get(key) or getattr(self.config, key, None) or 0
        return self._output.batch_matters or (
            rope.get("rope_type", rope.get("type")) == "longrope" and window > original
        )

    def batch_tokens(self) -> int:
        return 8192 if self.accelerated() and self._output.chunked else 1024

    def logits(self, tokens: Array, wanted: Array) -> Iterator[Logits]:
        with explained(self.name):
            yield from self._output(torch.from_numpy(tokens), torch.from_numpy(wanted))

    @cached_property
    def _has_cache(self) -> bool:
        """Of the usual kind, which a recurrent network has not."""
        try:
            step = self._cached_decoder()
            for _ in range(2):
                step(np.zeros(1, np.int64))
        except CalibrantError:
            return False
        return not virtual_tokens(self.network)

    def decoder(self) -> Callable[[Array], Logits]:
        return self._cached_decoder() if self._has_cache else super().decoder()

    def _cached_decoder(self) -> Callable[[Array], Logits]:
        key = "cache" if "cache" in inspect.signature(self.network.forward).parameters else "past_key_values"
        cache = None

        def step(last: Array) -> Logits:
            nonlocal cache
            tokens = torch.from_numpy(last[:, None]).to(input_device(self.network))
            with explained(self.name):
                output = self.network(input_ids=tokens, use_cache=True, **{key: cache})
                cache = output[key]
            logits: torch.Tensor = output.logits[:, -1]
            return logits

        return step
