"""Running a prefix once through a transformers network, and many sequences after it from its keys and values."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from calibrant._backends.output_layer import OutputLayer, count_virtual_tokens, find_cache_name, get_input_device

# These layers of a cache hold keys and values alone. Others hold a recurrent state, or an index for sparse attention.
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_CHECKED_TOKENS = 4


class PrefixRunner:
    """A network's way to share prefixes. It gives up once the cache fails, or differs from a whole run."""

    def __init__(self, network: PreTrainedModel, output_layer: OutputLayer) -> None:
        self._network = network
        self._output_layer = output_layer
        self._longest_checked = 0
        self.works = not count_virtual_tokens(network)

    def run(self, prefix: torch.Tensor) -> Callable[[torch.Tensor, torch.Tensor], Iterator[torch.Tensor]]:
        """Return a function that is called as the output layer is, with sequences that start with this prefix."""
        try:
            cache = self._fill_cache(prefix) if self.works else None
            self.works = cache is not None and (len(prefix) <= self._longest_checked or self._agrees(prefix, cache))
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception:  # Each architecture that takes no such cache raises its own kind.
            self.works = False
        if not self.works:
            return self._output_layer
        self._longest_checked = max(self._longest_checked, len(prefix))
        return partial(self._continue, cache, len(prefix))

    def _fill_cache(self, prefix: torch.Tensor) -> Any:
        """Return the prefix's keys and values, or None if the network keeps anything else."""
        tokens = prefix[None].to(get_input_device(self._network))
        body = self._network.base_model if self._output_layer.is_chunked else self._network
        cache = body(input_ids=tokens, use_cache=True)[find_cache_name(self._network)]
        is_plain = type(cache) is DynamicCache and all(type(layer).__name__ in _PLAIN_LAYERS for layer in cache.layers)
        return cache if is_plain else None

    def _continue(self, cache: Any, shared: int, tokens: torch.Tensor, mask: torch.Tensor) -> Iterator[torch.Tensor]:
        # A run makes new tensors and leaves the old ones alone, so the copy can be of views, one for each sequence.
        own = copy.copy(cache)
        own.layers = list(map(copy.copy, cache.layers))
        for layer in own.layers:
            if layer.keys is not None and layer.keys.numel():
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
