"""Running a prefix once through a transformers network, and many sequences after it from its keys and values."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from transformers import DynamicCache, PreTrainedModel

from calibrant._backends.output_layer import OutputLayer, count_virtual_tokens, find_cache_name, get_input_device
from calibrant._base.arrays import Array
from calibrant._text.prefixes import count_shared

Run: TypeAlias = Callable[[torch.Tensor, torch.Tensor], Iterator[torch.Tensor]]  # called as an `OutputLayer` is

# These layers of a cache hold keys and values alone. Others hold a recurrent state, or an index for sparse attention.
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_CHECKED_TOKENS = 4


def _list_filled_layers(cache: Any) -> list[Any]:
    return [layer for layer in cache.layers if layer.keys is not None and layer.keys.numel()]


class PrefixRunner:
    """A network's way to share prefixes. It gives up once the cache fails, or differs from a whole run."""

    def __init__(self, network: PreTrainedModel, output_layer: OutputLayer) -> None:
        self._network = network
        self._output_layer = output_layer
        self._longest_checked = 0
        self.works = not count_virtual_tokens(network)

    def run(self, prefixes: list[Array]) -> Iterator[Run]:
        """Yield, for each prefix, a function that runs the sequences that start with it."""
        cache, cached = DynamicCache(), max(prefixes, key=len, default=np.empty(0, np.int64))
        if len(cached) > self._longest_checked and self.works:
            self._check(cache, cached)
        else:
            cached = cached[:0]
        for prefix in prefixes:
            if not self.works:
                yield self._output_layer
                continue
            self._fill(cache, prefix, kept=count_shared(cached, prefix))
            cached = prefix
            yield partial(self._continue, cache, len(prefix))

    def _check(self, cache: Any, prefix: Array) -> None:
        """Fill an empty cache with a prefix, by way of one that shares only half of it, and see whether that works."""
        half = len(prefix) // 2
        try:
            own_cache = self._run_body(prefix[:_CHECKED_TOKENS], None)
            self.works = type(own_cache) is DynamicCache and all(
                type(layer).__name__ in _PLAIN_LAYERS for layer in own_cache.layers
            )
            if self.works:
                self._fill(cache, np.concatenate((prefix[:half], prefix[:_CHECKED_TOKENS])), kept=0)
                self._fill(cache, prefix, kept=half)
                self.works = self._agrees(torch.from_numpy(prefix), cache)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception:  # Each architecture that takes no such cache raises its own kind.
            self.works = False
        self._longest_checked = len(prefix)

    def _fill(self, cache: Any, prefix: Array, kept: int) -> None:
        """Make a cache hold a prefix, of which it has the first `kept` tokens already.

        The cache was made without the network's configuration, so it keeps what a sliding window has passed too.
        """
        for layer in _list_filled_layers(cache):
            layer.keys, layer.values = layer.keys[..., :kept, :], layer.values[..., :kept, :]
        if kept < len(prefix):
            self._run_body(prefix[kept:], cache)

    def _run_body(self, tokens: Array, cache: Any) -> Any:
        """Run tokens after those in a cache, or in a new one of the network's own kind, and return that cache."""
        ids = torch.from_numpy(tokens)[None].to(get_input_device(self._network))
        body = self._network.base_model if self._output_layer.is_chunked else self._network
        name = find_cache_name(self._network)
        return body(input_ids=ids, use_cache=True, **{name: cache})[name]

    def _continue(self, cache: Any, shared: int, tokens: torch.Tensor, mask: torch.Tensor) -> Iterator[torch.Tensor]:
        # A run makes new tensors and leaves the old ones alone, so the copy can be of views, one for each sequence.
        own = copy.copy(cache)
        own.layers = list(map(copy.copy, cache.layers))
        for layer in _list_filled_layers(own):
            layer.keys, layer.values = (each.expand(len(tokens), -1, -1, -1) for each in (layer.keys, layer.values))
        return self._output_layer(tokens[:, shared:], mask[:, shared:], own)

    def _agrees(self, prefix: torch.Tensor, cache: Any) -> bool:
        """Return whether some tokens after the prefix get the logits of a whole run from the cache, up to rounding."""
        tokens = torch.cat([prefix, prefix[-_CHECKED_TOKENS:]])[None]
        mask = (torch.arange(tokens.shape[1]) >= len(prefix))[None]
        (whole,) = (chunk.clone() for chunk in self._output_layer(tokens, mask))
        (cached,) = self._continue(cache, len(prefix), tokens, mask)
        tolerance = max(8 * torch.finfo(whole.dtype).eps, 1e-4) * whole.nan_to_num(neginf=0).abs().max()
        return bool((cached - whole).nan_to_num().abs().max() <= tolerance)
