"""Loading a causal language model, and getting its logits a chunk of positions at a time."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from calibrant._errors import CalibrantError, first_line, quote

_CHUNK_LOGITS = {"cpu": 1 << 25}
_DEVICE_CHUNK_LOGITS = 1 << 27
DTYPES = ("float32", "bfloat16", "float16", "float64")


def load(name: str, dtype: str, trust_remote_code: bool) -> tuple[Any, Any]:
    """The network and the tokenizer of a hub id or a folder."""
    if dtype not in DTYPES:
        raise CalibrantError(f"unknown dtype {quote(dtype)}; choose from {', '.join(DTYPES)}")
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        network, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=getattr(torch, dtype), trust_remote_code=trust_remote_code, output_loading_info=True
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # the hub client, transformers and safetensors each have their own kinds
        advice = (
            "pass --trust-remote-code if you trust its authors"
            if "trust_remote_code" in str(error)
            else ("give the hub id (owner/name) or the folder of a causal language model and its tokenizer")
        )
        raise CalibrantError(
            f"cannot load the model {quote(name, 200)}: {first_line(error).rstrip('.')}; {advice}"
        ) from error
    if report["missing_keys"]:
        raise CalibrantError(
            f"{quote(name, 200)} lacks weights such as {min(report['missing_keys'])}, which would be random; "
            "give a complete causal language model"
        )
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise CalibrantError(f"{quote(name, 200)} has no tokenizer; save one there with tokenizer.save_pretrained")
    return network, tokenizer


def fingerprint(network: Any, tokenizer: Any) -> str:
    """A checksum of the vocabulary and of a spread of values from every tensor, to tell checkpoints apart."""
    checksum = hashlib.blake2b(repr(sorted(tokenizer.get_vocab().items())).encode(), digest_size=8)
    for tensor in network.state_dict().values():
        if isinstance(tensor, torch.Tensor) and tensor.numel() and not tensor.is_meta:
            flat = tensor.detach().reshape(-1)
            checksum.update(flat[:: max(len(flat) // 4096, 1) | 1].cpu().double().numpy().tobytes())
    return checksum.hexdigest()


class Logits:
    """A network's logits at chosen positions.

    Where they are just the output layer applied to the last hidden state, that layer runs on a chunk of positions at
    a time. A probe shows whether this is so; models that scale or cap their logits run whole.
    """

    def __init__(self, network: Any, name: str) -> None:
        self._network, self._head = network, network.get_output_embeddings()
        self._buffer: Any = None
        size = network.get_input_embeddings().weight.shape[0]
        probe = torch.tensor([[11, 7, 23, 5], [11, 7, 2, 19]], device=network.device) % size
        whole = network(input_ids=probe, use_cache=False).logits
        self.vocabulary = whole.shape[-1]
        early, late = (whole[0] - whole[1]).float().abs().view(2, -1).amax(dim=1)
        if early > 1e-3 * late + 8 * torch.finfo(whole.dtype).eps * whole.abs().max():
            raise CalibrantError(
                f"{quote(name, 200)} looks at later tokens, so it has no perplexity; give a causal model"
            )
        try:
            self.chunked = torch.equal(self._head(self._hidden(probe)).to(whole.dtype), whole)
        except (AttributeError, TypeError, RuntimeError):
            self.chunked = False

    def _hidden(self, tokens: torch.Tensor) -> Any:
        return self._network.base_model(input_ids=tokens, use_cache=False).last_hidden_state

    def __call__(self, tokens: torch.Tensor, wanted: torch.Tensor) -> Iterator[torch.Tensor]:
        """Logits at the `wanted` positions of right-padded `tokens`, in order. Each chunk may overwrite the last."""
        tokens, wanted = tokens.to(self._network.device), wanted.to(self._network.device)
        if not self.chunked:
            whole = self._network(input_ids=tokens, use_cache=False).logits
            yield from (row[keep.to(row.device)] for row, keep in zip(whole, wanted, strict=True))
            return
        hidden = self._hidden(tokens)
        hidden = hidden[wanted.to(hidden.device)]
        most = max(_CHUNK_LOGITS.get(hidden.device.type, _DEVICE_CHUNK_LOGITS) // self.vocabulary, 1)
        chunks = hidden.tensor_split(-(-len(hidden) // most))
        head = self._head
        if (
            type(head) is not torch.nn.Linear
            or head.bias is not None
            or head.weight.device != hidden.device
            or torch.is_autocast_enabled(hidden.device.type)
        ):
            yield from map(head, chunks)
            return
        # Fresh pages cost as much as the kernel does, so one buffer serves every chunk.
        if self._buffer is None or (self._buffer.dtype, self._buffer.device) != (hidden.dtype, hidden.device):
            self._buffer = hidden.new_empty(most, self.vocabulary)
        for chunk in chunks:
            yield torch.mm(chunk, head.weight.T, out=self._buffer[: len(chunk)])
