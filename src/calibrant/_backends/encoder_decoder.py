"""The back end for Hugging Face's encoder-decoders, such as T5 and BART."""

from collections.abc import Iterator

import torch
from torch.nn.utils.rnn import pad_sequence

from calibrant._backends.output_layer import explained, input_device
from calibrant._backends.transformers import Transformers
from calibrant._base.arrays import Array, Logits
from calibrant._base.errors import CalibrantError
from calibrant._text.backend import EncoderDecoder, Tokens


class Seq2Seq(Transformers, EncoderDecoder):
    def encode_pair(self, prompt: str, completion: str) -> tuple[list[int], Tokens]:
        """Each side with the special tokens that the tokenizer gives it, as in training."""
        (given,) = self.tokenize([prompt], split_special_tokens=False)
        (wanted,) = self.tokenize([completion], side="text_target", split_special_tokens=False)
        if not given.ids:
            raise CalibrantError("its prompt is empty, and an encoder needs one")
        ends = None if wanted.ends is None else [0, *wanted.ends]
        return given.ids, Tokens([self._decoder_start(wanted.ids), *wanted.ids], ends)

    def _decoder_start(self, labels: list[int]) -> int:
        if self.config.model_type in ("mbart", "plbart"):  # which start with their last label, such as the language
            return labels[-1]
        for key in ("decoder_start_token_id", "bos_token_id"):
            if (token := getattr(self.config, key, None)) is not None:
                return int(token)
        raise CalibrantError("its config.json has no decoder_start_token_id; add it")

    def batch_matters(self, window: int) -> bool:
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
        with explained(self.name):
            device = input_device(self.network)
            logits = self.network(**{key: value.to(device) for key, value in inputs.items()}, use_cache=False).logits
        yield logits[torch.from_numpy(wanted).to(logits.device)]
