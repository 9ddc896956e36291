"""Computing a transformers network's logits, a chunk of positions at a time."""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel

from calibrant._base.errors import CalibrantError, first_line, quote

_CPU_CHUNK_LOGITS = 1 << 25
_DEVICE_CHUNK_LOGITS = 1 << 27
# These are arbitrary token ids. The second row shares only its first half with the first, and the third shares none.
_PROBE_ROWS = [[11, 7, 23, 5], [11, 7, 2, 19], [283, 1201, 97, 4093]]


def count_virtual_tokens(network: PreTrainedModel) -> int:
    """Return the length of the learnt prompt that peft puts before the input, or 0 if there is none."""
    return int(getattr(getattr(network, "active_peft_config", None), "num_virtual_tokens", 0))


def get_input_device(network: PreTrainedModel) -> torch.device:
    """Return the device of the input embeddings, or the CPU if they are offloaded, and so on the meta device."""
    device: torch.device = network.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device


@contextmanager
def explain_failure(name: str) -> Iterator[None]:
    """Report whatever goes wrong inside the network as a CalibrantError, unless it ran out of memory."""
    try:
        yield
    except (CalibrantError, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # Each architecture raises its own kinds.
        raise CalibrantError(
            f"{quote(name, 200)} could not be run on tokens alone ({type(error).__name__}: {first_line(error)}); "
            "give a causal language model of text or, if only long texts fail, a smaller window"
        ) from error


def unwrap_network(network: PreTrainedModel) -> PreTrainedModel:
    """Return the network of transformers itself, from inside any wrapper such as peft's."""
    return next(module for module in network.modules() if isinstance(module, PreTrainedModel))


def find_cache_name(network: PreTrainedModel) -> str:
    """Return what this release of transformers calls the network's cache, as an argument and in its output."""
    return "cache" if "cache" in inspect.signature(unwrap_network(network).forward).parameters else "past_key_values"


class OutputLayer:
    """A network's logits at chosen positions.

    Where they are just the output layer applied to the last hidden state, that layer runs on a chunk of positions at
    a time. A probe shows whether this is so; models that scale or cap their logits run whole. The probe also shows
    whether the network is causal, and whether one row of a batch affects another.
    """

    def __init__(self, network: PreTrainedModel, name: str) -> None:
        self._network = network
        self._head = network.get_output_embeddings()
        self._buffer: torch.Tensor | None = None

        n_embeddings = network.get_input_embeddings().weight.shape[0]
        rows = torch.tensor(_PROBE_ROWS, device=get_input_device(network)) % n_embeddings
        probe = rows[[0, 1]]
        logits = self._run_whole(probe)
        self._vocabulary_size = logits.shape[-1]
        eps = torch.finfo(logits.dtype).eps
        largest = logits.nan_to_num(neginf=0).abs().max()

        # A causal network gives both rows the same logits in their shared half, up to rounding.
        first_half_gap, second_half_gap = (logits[0] - logits[1]).nan_to_num().float().abs().view(2, -1).amax(dim=1)
        if first_half_gap > 1e-3 * second_half_gap + 8 * eps * largest:
            raise CalibrantError(
                f"{quote(name, 200)} looks at later tokens, so it has no perplexity; give a causal model"
            )
        # Run the first row beside another, and see whether its logits move by more than rounding.
        gap_in_other_batch = (self._run_whole(rows[[0, 2]])[0] - logits[0]).nan_to_num().abs().max()
        self.batch_matters = bool(gap_in_other_batch > max(8 * eps, 1e-4) * largest)
        self.is_chunked = not self.batch_matters and self._is_plain_head(probe, logits)

    def _is_plain_head(self, tokens: torch.Tensor, logits: torch.Tensor) -> bool:
        """Return whether the output layer, applied to the last hidden state, gives exactly these logits."""
        try:
            return torch.equal(self._head(self._run_to_hidden(tokens)).to(logits.dtype), logits)
        except (AttributeError, TypeError, RuntimeError):
            return False

    def _pass_cache(self, cache: object) -> dict[str, object]:
        return {"use_cache": False} if cache is None else {"use_cache": True, find_cache_name(self._network): cache}

    def _run_whole(self, tokens: torch.Tensor, cache: object = None) -> torch.Tensor:
        """Return the logits at every position of the tokens, and at none of a learnt prompt."""
        mask = {"attention_mask": torch.ones_like(tokens)} if count_virtual_tokens(self._network) else {}
        logits: torch.Tensor = self._network(input_ids=tokens, **self._pass_cache(cache), **mask).logits
        return logits[:, -tokens.shape[1] :]

    def _run_to_hidden(self, tokens: torch.Tensor, cache: object = None) -> torch.Tensor:
        hidden: torch.Tensor = self._network.base_model(input_ids=tokens, **self._pass_cache(cache)).last_hidden_state
        return hidden

    def __call__(self, tokens: torch.Tensor, mask: torch.Tensor, cache: object = None) -> Iterator[torch.Tensor]:
        """Yield the logits where `mask` is true in right-padded `tokens`, in order. A chunk may overwrite the last.

        `cache` has the keys and values of what came before the tokens, and is added to.
        """
        tokens = tokens.to(get_input_device(self._network))
        if not self.is_chunked:
            for logits, row_mask in zip(self._run_whole(tokens, cache), mask, strict=True):
                yield logits[row_mask.to(logits.device)]
            return
        hidden = self._run_to_hidden(tokens, cache)
        hidden = hidden[mask.to(hidden.device)]
        chunk_logits = _CPU_CHUNK_LOGITS if hidden.device.type == "cpu" else _DEVICE_CHUNK_LOGITS
        max_rows = max(chunk_logits // self._vocabulary_size, 1)
        chunks = hidden.tensor_split(math.ceil(len(hidden) / max_rows))
        if not self._is_matrix_product(hidden.device):
            yield from map(self._head, chunks)
            return
        # Fresh pages of memory cost as much as the scoring kernel does, so one buffer serves every chunk.
        if self._buffer is None or (self._buffer.dtype, self._buffer.device) != (hidden.dtype, hidden.device):
            self._buffer = hidden.new_empty(max_rows, self._vocabulary_size)
        for chunk in chunks:
            yield torch.mm(chunk, self._head.weight.T, out=self._buffer[: len(chunk)])

    def _is_matrix_product(self, device: torch.device) -> bool:
        """Return whether the output layer only multiplies by its weights, which are on this device."""
        return (
            type(self._head) is torch.nn.Linear
            and type(self._head.weight) is torch.nn.Parameter  # and so is not quantised
            and self._head.bias is None
            and self._head.weight.device == device
            and not torch.is_autocast_enabled(device.type)
        )
