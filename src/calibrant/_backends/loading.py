"""Finding a model on the hub or in a folder, and loading it."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from calibrant._base.errors import CalibrantError, first_line, quote, require
from calibrant._base.options import ModelOptions

DTYPES = ("float32", "bfloat16", "float16", "float64")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


@contextmanager
def quiet() -> Iterator[None]:
    """Without transformers' progress bars and advice, which is about other uses than ours."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def moved(network: PreTrainedModel, device: str | None) -> PreTrainedModel:
    try:
        return network.to(device) if device else network
    except (RuntimeError, AssertionError) as error:
        raise CalibrantError(f"cannot use the device {quote(device)} ({first_line(error)}); try cpu") from error


@dataclass(frozen=True)
class ModelLocation:
    """A hub id or a folder."""

    name: str
    revision: str | None
    trusted: bool
    adapter: str | None = None  # that names this as its base

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trusted}

    def file(self, name: str) -> str | None:
        """The path of one of its files, if it has that."""
        try:
            found: str | None = transformers.utils.cached_file(self.name, name, revision=self.revision)
        except OSError:
            return None
        return found

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            with quiet():
                yield
        except (CalibrantError, MemoryError):
            raise
        except Exception as error:  # the hub client, transformers and safetensors each have their own kinds
            what = f"the model {quote(self.name, 200)}" + (f" at {quote(self.revision)}" if self.revision else "")
            advice = "give the hub id (owner/name) or the folder of a language model and its tokenizer"
            if self.adapter:
                what += f", which is the base of {quote(self.adapter, 200)}"
                advice = "say where it is in base_model_name_or_path, in the adapter's adapter_config.json"
            if "trust_remote_code" in str(error):
                advice = "pass --trust-remote-code if you trust its authors"
            raise CalibrantError(f"cannot load {what}: {first_line(error).rstrip('.')}; {advice}") from error


@dataclass(frozen=True, eq=False)
class StoredModel:
    """A model of which all is read but the weights. `base` is `place`, unless that holds only an adapter."""

    place: ModelLocation
    base: ModelLocation
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    adapter: Any  # peft's configuration, or None
    running: ModelOptions

    @classmethod
    def find(cls, name: str, tokenizer: PreTrainedTokenizerBase | None, running: ModelOptions) -> Self:
        if running.dtype not in (None, *DTYPES):
            raise CalibrantError(f"unknown dtype {quote(running.dtype)}; choose from {', '.join(DTYPES)}")
        place = base = ModelLocation(os.path.expanduser(name), running.revision, running.trust_remote_code)
        local, adapter = os.path.isdir(place.name), None
        if local and running.revision:
            raise CalibrantError(f"{quote(name, 200)} is a folder, which has no revisions; leave out the revision")
        with place.reading():
            # A folder with a whole model beside an adapter is left to transformers.
            if place.file("adapter_config.json") and not (local and place.file("config.json")):
                adapter = require("peft", "hf").PeftConfig.from_pretrained(place.name, revision=place.revision)
                base = ModelLocation(str(adapter.base_model_name_or_path), adapter.revision, place.trusted, name)
        with base.reading():
            config = transformers.AutoConfig.from_pretrained(base.name, **base.options)
        if tokenizer is None:
            home = place if adapter is None or any(map(place.file, _TOKENIZER_FILES)) else base
            with home.reading():
                tokenizer = transformers.AutoTokenizer.from_pretrained(home.name, **home.options)
                if home is not place and (template := place.file("chat_template.jinja")):
                    tokenizer.chat_template = Path(template).read_text("utf-8")
            if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
                raise CalibrantError(
                    f"{quote(home.name, 200)} has no tokenizer; save one there with tokenizer.save_pretrained"
                )
        return cls(place, base, config, tokenizer, adapter, running)

    def _loader(self) -> Any:
        """A model of images and text, such as LLaVA, is scored on text alone."""
        kind = type(self.config)
        if is_encoder_decoder(self.config):
            return transformers.AutoModelForSeq2SeqLM
        if (
            kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            and not self.config.is_encoder_decoder
        ):
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM

    def is_accelerated(self) -> bool:
        """Return whether the weights will be loaded onto a GPU or the like."""
        if self.running.device in (None, "auto"):
            return torch.cuda.is_available()
        return not str(self.running.device).startswith("cpu")

    def load(self) -> PreTrainedModel:
        device = self.running.device or ("cuda" if torch.cuda.is_available() else "cpu")
        options = {"dtype": getattr(torch, self.running.dtype or "float32"), "output_loading_info": True}
        options |= {"device_map": "auto"} if device == "auto" else {}
        with self.base.reading():
            network, report = self._loader().from_pretrained(self.base.name, **self.base.options, **options)
        if report["missing_keys"]:
            raise CalibrantError(
                f"{quote(self.base.name, 200)} lacks weights such as {min(report['missing_keys'])}, which would be "
                "random; give a complete causal language model"
            )
        if self.adapter is not None:
            with self.place.reading():
                network = self._adapted(network)
        return network if device == "auto" else moved(network, device)

    def _adapted(self, network: PreTrainedModel) -> PreTrainedModel:
        peft, place = require("peft", "hf"), self.place
        if self.adapter.task_type not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
            raise CalibrantError(f"{quote(place.name, 200)} is an adapter for {self.adapter.task_type}, not for text")
        size = network.get_input_embeddings().weight.shape[0]
        if len(self.tokenizer) > size:  # tokens were added for it
            saved = peft.load_peft_weights(place.name, device="cpu", revision=place.revision)
            rows = [len(tensor) for tensor in saved.values() if tensor.ndim == 2 and len(tensor) >= len(self.tokenizer)]
            network.resize_token_embeddings(max(rows, default=size), mean_resizing=False)
        with warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always")
            adapted = peft.PeftModel.from_pretrained(network, place.name, revision=place.revision, torch_device="cpu")
        if any("adapter keys" in str(warning.message) for warning in raised):
            raise CalibrantError(
                f"the weights of {quote(place.name, 200)} do not fit the layers of {quote(self.base.name, 200)}, so "
                "some would have no effect; give the base that it was trained on, in its adapter_config.json"
            )
        # LoRA works inside the layers, and without peft's wrapper the output layer can run on a chunk at a time.
        inside = self.adapter.peft_type == "LORA" and not getattr(self.adapter, "alora_invocation_tokens", None)
        return adapted.get_base_model() if inside else adapted


def is_encoder_decoder(config: PreTrainedConfig) -> bool:
    """Of text. That of speech is not one here, as its decoder can be scored alone."""
    return bool(config.is_encoder_decoder) and type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
