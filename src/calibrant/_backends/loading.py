"""Finding a Hugging Face model on the hub or in a folder, and loading it."""

import json
import logging
import logging.handlers
import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from calibrant._base.errors import CalibrantError, first_line, import_optional, quote
from calibrant._base.options import ModelOptions

DTYPES = ("float32", "bfloat16", "float16", "float64")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
# Saved weights that scoring text has no use for: other senses and heads, drafting layers, and buffers of old releases.
_SPARE_WEIGHTS = re.compile(
    r"vision|visual|audio|image|video|speech|mm_|multi_?modal|projector|resampler|\bmtp|nextn|pooler|inv_freq"
    r"|(v|value|multiple_choice)_head|embed_positions\.weights$|masked_bias|(attn|attention)\.(bias|causal_mask)$|position_ids"
)
# What transformers warns of that is dealt with here, or that is only about generating.
_SETTLED_WARNINGS = re.compile(r"LOAD REPORT|fix_mistral_regex|generation|newly initialized|is deprecated|HF_TOKEN")
_LOGGING_LOCK = threading.RLock()


@contextmanager
def silence_this_thread() -> Iterator[None]:
    """Keep what transformers logs in this thread, such as advice on faster kernels, off standard error."""
    thread = threading.get_ident()

    def is_from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with _LOGGING_LOCK:
        handlers = list(transformers.utils.logging.get_logger().handlers)
    for handler in handlers:
        handler.addFilter(is_from_another_thread)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_from_another_thread)


@contextmanager
def _collect_warnings() -> Iterator[list[str]]:
    """Turn off transformers' progress bars, and keep its warnings in a list in place of standard error."""
    library = transformers.utils.logging
    logger = library.get_logger()
    collector = logging.handlers.BufferingHandler(capacity=1000)
    collector.setLevel(logging.WARNING)
    messages: list[str] = []
    with _LOGGING_LOCK:
        handlers, level, had_progress_bars = logger.handlers, logger.level, library.is_progress_bar_enabled()
        logger.handlers = [collector]
        logger.setLevel(logging.WARNING)
        library.disable_progress_bar()
        try:
            yield messages
        finally:
            messages += [record.getMessage() for record in collector.buffer if record.thread == threading.get_ident()]
            logger.handlers = handlers
            logger.setLevel(level)
            if had_progress_bars:
                library.enable_progress_bar()


@contextmanager
def _forbid_conversion() -> Iterator[None]:
    """Keep transformers from posting the name of a model without safetensors to a public service that converts it."""
    name = "DISABLE_SAFETENSORS_CONVERSION"
    earlier = os.environ.get(name)
    os.environ[name] = "1"
    try:
        yield
    finally:
        if earlier is None:
            del os.environ[name]
        else:
            os.environ[name] = earlier


def move_to_device(network: PreTrainedModel, device: str | None) -> PreTrainedModel:
    """Return the network on the device, or where it is if none is named. Refuse a device that cannot be used."""
    try:
        return network.to(device) if device else network
    except (RuntimeError, AssertionError) as error:
        raise CalibrantError(f"cannot use the device {quote(device)} ({first_line(error)}); try cpu") from error


def is_encoder_decoder(config: PreTrainedConfig) -> bool:
    """Return whether it is an encoder-decoder of text."""
    is_of_text = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    return bool(getattr(config, "is_encoder_decoder", False)) and is_of_text


def refuse_other_tasks(config: PreTrainedConfig, name: str) -> None:
    """Refuse a network whose predictions of text are not those of a language model."""
    if (
        type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
        and getattr(config, "is_encoder_decoder", False)
        and not is_encoder_decoder(config)
    ):
        raise CalibrantError(
            f"{quote(name, 200)} predicts text from audio, which it would not hear; give a model of text"
        )
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_encoder_decoder(config)
    if is_masked and not (getattr(config, "is_decoder", False) or getattr(config, "causal", False)):
        raise CalibrantError(f"{quote(name, 200)} looks at later tokens, so it has no perplexity; give a causal model")


@dataclass(frozen=True)
class ModelLocation:
    """A hub id or a folder."""

    name: str
    revision: str | None
    trust_remote_code: bool
    base_of: str | None = None  # the adapter that names this model as its base, if that is how it was found
    warnings: list[str] = field(default_factory=list, compare=False)  # those of transformers that still stand

    def from_pretrained(self, auto_class: Any, **keywords: Any) -> Any:
        """Load a configuration, tokenizer or network from here, with one of transformers' Auto classes."""
        return auto_class.from_pretrained(
            self.name, revision=self.revision, trust_remote_code=self.trust_remote_code, **keywords
        )

    def find_file(self, file_name: str) -> str | None:
        """Return the local path of one of the model's files, or None if it has no such file."""
        try:
            path: str | None = transformers.utils.cached_file(self.name, file_name, revision=self.revision)
        except OSError:
            return None
        return path

    def lacks_file(self, file_name: str) -> bool:
        """Return whether the model is known to have no such file. Refuse one that is only missing from the cache."""
        if self.find_file(file_name):
            return False
        if (
            not os.path.isdir(self.name)
            and try_to_load_from_cache(self.name, file_name, revision=self.revision) is None
        ):
            raise CalibrantError(
                f"the hub cannot be reached, and the cache does not say whether {quote(self.name, 200)} has its own "
                f"{file_name}; run once with the hub, or give a folder"
            )
        return True

    @contextmanager
    def explain_errors(self) -> Iterator[None]:
        """Keep transformers' warnings, and report any error as a failure to load this model, with advice."""
        try:
            with _collect_warnings() as messages, _forbid_conversion():
                yield
            unsettled = (text for text in messages if not _SETTLED_WARNINGS.search(text))
            self.warnings.extend(f"transformers warns: {' '.join(text.split())[:400]}" for text in unsettled)
        except (CalibrantError, MemoryError):
            raise
        except Exception as error:  # The hub client, transformers and safetensors each raise their own kinds.
            model = f"the model {quote(self.name, 200)}"
            advice = "give the hub id (owner/name) or the folder of a language model and its tokenizer"
            if self.revision:
                model += f" at {quote(self.revision)}"
            if self.base_of:
                model += f", which is the base of {quote(self.base_of, 200)}"
                advice = "say where it is in base_model_name_or_path, in the adapter's adapter_config.json"
            if isinstance(error.__cause__, GatedRepoError) or "gated repo" in str(error):
                advice = "accept its licence on the hub, and log in with `hf auth login` or set HF_TOKEN"
            if "trust_remote_code" in str(error):
                advice = "pass --trust-remote-code if you trust its authors"
            raise CalibrantError(f"cannot load {model}: {first_line(error).rstrip('.')}; {advice}") from error


@dataclass(frozen=True, eq=False)
class StoredModel:
    """A model whose configuration and tokenizer have been read, but not yet its weights."""

    location: ModelLocation
    base: ModelLocation  # the same as `location`, unless that holds only an adapter
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    adapter_config: Any  # peft's, or None
    options: ModelOptions

    @classmethod
    def find(cls, name: str, tokenizer: PreTrainedTokenizerBase | None, options: ModelOptions) -> Self:
        """Find a model or an adapter by its hub id or folder. Its tokenizer is loaded unless one is given."""
        if options.dtype not in (None, *DTYPES):
            raise CalibrantError(f"unknown dtype {quote(options.dtype)}; choose from {', '.join(DTYPES)}")
        location = base = ModelLocation(os.path.expanduser(name), options.revision, options.trust_remote_code)
        is_folder = os.path.isdir(location.name)
        if is_folder and options.revision:
            raise CalibrantError(f"{quote(name, 200)} is a folder, which has no revisions; leave out the revision")
        adapter_config = None
        with location.explain_errors():
            if location.find_file("adapter_config.json"):
                if is_folder and any(any(Path(location.name).glob(pattern)) for pattern in _WEIGHT_FILES):
                    raise CalibrantError(
                        f"{quote(name, 200)} holds both a whole model and an adapter, which may or may not be merged "
                        "into it; move the adapter's files to a folder of their own, and give whichever you mean"
                    )
                peft = import_optional("peft", "hf")
                adapter_config = peft.PeftConfig.from_pretrained(location.name, revision=location.revision)
                base_name = str(adapter_config.base_model_name_or_path)
                base = ModelLocation(base_name, adapter_config.revision, options.trust_remote_code, base_of=name)
        with base.explain_errors():
            config = base.from_pretrained(transformers.AutoConfig)
        refuse_other_tasks(config, name)
        return cls(
            location=location,
            base=base,
            config=config,
            tokenizer=_load_tokenizer(location, base, config) if tokenizer is None else tokenizer,
            adapter_config=adapter_config,
            options=options,
        )

    @property
    def warnings(self) -> list[str]:
        """What transformers has warned of so far, and was not dealt with."""
        return [*self.location.warnings, *self.base.warnings]

    def is_accelerated(self) -> bool:
        """Return whether the weights will be loaded onto a GPU or the like."""
        if self.options.device in (None, "auto"):
            return torch.cuda.is_available()
        return not str(self.options.device).startswith("cpu")

    def load(self) -> PreTrainedModel:
        """Load the network onto its device, with any adapter applied."""
        device = self.options.device or ("cuda" if torch.cuda.is_available() else "cpu")
        keywords = {"dtype": getattr(torch, self.options.dtype or "float32"), "output_loading_info": True}
        quantisation = getattr(self.config, "quantization_config", None) or {}
        if self.options.dtype is None and quantisation.get("quant_method") == "torchao":
            keywords["dtype"] = "auto"  # Its tensors work only with the type that they were made for.
        if device == "auto":
            keywords["device_map"] = "auto"
        if getattr(self.config.get_text_config(), "attn_logit_softcapping", None):
            keywords["attn_implementation"] = "eager"  # Some releases of transformers drop the cap in any other.
        with self.base.explain_errors():
            network, loading_info = self.base.from_pretrained(self._choose_auto_class(), **keywords)
        if missing := loading_info["missing_keys"]:
            raise CalibrantError(
                f"{quote(self.base.name, 200)} lacks weights such as {min(missing)}, which would be random; "
                "give a complete causal language model"
            )
        text_config = self.config.get_text_config()
        n_draft_layers = getattr(text_config, "num_nextn_predict_layers", None) or 0
        draft_layers = [f"layers.{text_config.num_hidden_layers + index}." for index in range(n_draft_layers)]
        unused = [key for key in loading_info["unexpected_keys"] if not _SPARE_WEIGHTS.search(key)]
        if unused := [key for key in unused if not any(layer in key for layer in draft_layers)]:
            raise CalibrantError(
                f"{quote(self.base.name, 200)} has weights such as {min(unused)} that transformers would not use, as "
                "with a quantisation that it does not know; install what the model needs, or give a plain copy"
            )
        if self.adapter_config is not None:
            with self.location.explain_errors():
                network = self._apply_adapter(network)
        return network if device == "auto" else move_to_device(network, device)

    def _choose_auto_class(self) -> Any:
        """Return the class that loads the network. A model of images and text, such as LLaVA, is scored on text."""
        if is_encoder_decoder(self.config):
            return transformers.AutoModelForSeq2SeqLM
        config_class = type(self.config)
        if config_class not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or self.config.is_encoder_decoder:
            return transformers.AutoModelForCausalLM
        needs_whole = config_class not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if self.adapter_config is not None:  # Its keys show whether it was trained on the whole model.
            peft = import_optional("peft", "hf")
            keys = peft.load_peft_weights(self.location.name, device="cpu", revision=self.location.revision)
            needs_whole |= any(".language_model." in key for key in keys)
        return transformers.AutoModelForImageTextToText if needs_whole else transformers.AutoModelForCausalLM

    def _apply_adapter(self, network: PreTrainedModel) -> PreTrainedModel:
        """Return the base network with the PEFT adapter loaded onto it. Refuse an adapter that does not fit."""
        peft = import_optional("peft", "hf")
        name, revision = self.location.name, self.location.revision
        config = self.adapter_config
        if config.task_type not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
            raise CalibrantError(f"{quote(name, 200)} is an adapter for {config.task_type}, not for text")

        n_embeddings = network.get_input_embeddings().weight.shape[0]
        if len(self.tokenizer) > n_embeddings:  # Tokens were added, so the adapter has saved larger embeddings.
            tensors = peft.load_peft_weights(name, device="cpu", revision=revision).values()
            sizes = [len(tensor) for tensor in tensors if tensor.ndim == 2 and len(tensor) >= len(self.tokenizer)]
            network.resize_token_embeddings(max(sizes, default=n_embeddings), mean_resizing=False)

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            adapted = peft.PeftModel.from_pretrained(network, name, revision=revision, torch_device="cpu")
        if any("adapter keys" in str(warning.message) for warning in caught):
            raise CalibrantError(
                f"the weights of {quote(name, 200)} do not fit the layers of {quote(self.base.name, 200)}, so "
                "some would have no effect; give the base that it was trained on, in its adapter_config.json"
            )
        # LoRA works inside the layers, and without peft's wrapper the output layer can run on a chunk at a time.
        is_plain_lora = config.peft_type == "LORA" and not getattr(config, "alora_invocation_tokens", None)
        return adapted.get_base_model() if is_plain_lora else adapted


def _mend_mistral_pattern(tokenizer: PreTrainedTokenizerBase, source: ModelLocation) -> None:
    """Give a tokenizer the right pattern, if it has that of `source` and transformers calls that one wrong."""
    original = (
        tokenizer if tokenizer.name_or_path == source.name else source.from_pretrained(transformers.AutoTokenizer)
    )
    core, original_core = (getattr(each, "backend_tokenizer", None) for each in (tokenizer, original))
    is_marked = any(getattr(each, "fix_mistral_regex", None) is False for each in (original, original_core))
    # The cure would ruin a tokenizer that has no pattern.
    if not is_marked or core is None or original_core is None or type(core.pre_tokenizer).__name__ != "Sequence":
        return
    if core.pre_tokenizer.__getstate__() == original_core.pre_tokenizer.__getstate__():
        mended = source.from_pretrained(type(original), fix_mistral_regex=True)
        core.pre_tokenizer = mended.backend_tokenizer.pre_tokenizer


def _load_tokenizer(location: ModelLocation, base: ModelLocation, config: PreTrainedConfig) -> PreTrainedTokenizerBase:
    """Load a model's tokenizer. An adapter that has none takes its base's, but keeps any chat template of its own."""
    uses_base = base is not location and all(map(location.lacks_file, _TOKENIZER_FILES))
    source = base if uses_base else location
    with source.explain_errors():
        tokenizer = source.from_pretrained(transformers.AutoTokenizer)
        if type(tokenizer).__name__.startswith("MistralCommon") and source.find_file("tokenizer.json"):
            tokenizer = source.from_pretrained(transformers.TokenizersBackend)  # Mistral's own takes no template.
        # An adapter has no configuration, by which transformers would know its tokenizer for one of Mistral's.
        is_mistral = re.search("[sx]tral", config.model_type) and base.find_file("tokenizer.json")
        _mend_mistral_pattern(tokenizer, base if is_mistral else source)
        if uses_base and (template_path := location.find_file("chat_template.jinja")):
            tokenizer.chat_template = Path(template_path).read_text("utf-8")
        if getattr(tokenizer, "chat_template", "") is None and (
            template_path := source.find_file("chat_template.json")
        ):
            tokenizer.chat_template = json.loads(Path(template_path).read_bytes())["chat_template"]  # a processor's
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:  # It has next to nothing but special tokens.
        raise CalibrantError(
            f"{quote(source.name, 200)} has no tokenizer; save one there with tokenizer.save_pretrained"
        )
    return tokenizer
