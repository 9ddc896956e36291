"""The back end for Hugging Face's encoder-decoders, such as T5 and BART."""

from collections.abc import Iterator

import torch
from torch.nn.utils.rnn import pad_sequence

from calibrant._backends.output_layer import explain_failure, get_input_device
from calibrant._backends.transformers import TransformersBackend
from calibrant._base.arrays import Array, Logits
from calibrant._base.errors import CalibrantError
from calibrant._text.backend import EncoderDecoder, Tokens


class Seq2SeqBackend(TransformersBackend, EncoderDecoder):
    """A transformers encoder-decoder, which scores each completion given its prompt."""

    def encode_pair(self, prompt: str, completion: str) -> tuple[list[int], Tokens]:
        """Encode both sides, each with the special tokens that the tokenizer gives it, as in training."""
        (source,) = self._tokenize([prompt], split_special_tokens=False)
        (target,) = self._tokenize([completion], side="text_target", split_special_tokens=False)
        if not source.ids:
            raise CalibrantError("its prompt is empty, and an encoder needs one")
        ends = None if target.ends is None else [0, *target.ends]
        return source.ids, Tokens([self._find_decoder_start(target.ids), *target.ids], ends)

    def _find_decoder_start(self, labels: list[int]) -> int:
        """Return the token that the decoder's input begins with. `labels` are the ids that it is to predict."""
        if self.config.model_type in ("mbart", "plbart"):  # These start with their last label, such as the language.
            return labels[-1]
        for key in ("decoder_start_token_id", "bos_token_id"):
            if (token := getattr(self.config, key, None)) is not None:
                return int(token)
        raise CalibrantError("its config.json has no decoder_start_token_id; add it")

    def batch_matters(self, window: int) -> bool:
        """Return whether the network is dynamically quantised, which takes its scales from the whole batch."""
        return any("quantized.dynamic" in type(module).__module__ for module in self.network.modules())

    def batch_tokens(self) -> int:
        return 4096 if self.accelerated() else 1024

    def logits(self, tokens: Array, wanted: Array) -> Iterator[Logits]:
        raise CalibrantError(f"{self.name} is an encoder-decoder, which needs a prompt")

    def logits_given(self, prompts: list[Array], tokens: Array, wanted: Array) -> Iterator[Logits]:
        rows = list(map(torch.from_numpy, prompts))
        inputs = {
            "input_ids": pad_sequence(rows, batch_first=True, padding_value=self.tokenizer.pad_token_id or 0),
            "attention_mask": pad_sequence(list(map(torch.ones_like, rows)), batch_first=True),
            "decoder_input_ids": torch.from_numpy(tokens),
        }
        with explain_failure(self.name):
            device = get_input_device(self.network)
            logits = self.network(**{key: value.to(device) for key, value in inputs.items()}, use_cache=False).logits
        yield logits[torch.from_numpy(wanted).to(logits.device)]
