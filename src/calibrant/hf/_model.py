"""A causal language model, scored token by token."""

from __future__ import annotations

import copy
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from calibrant._arrays import Array, Seed, as_labels, check_length, digest, encode
from calibrant._errors import CalibrantError, check_whole, first_line, quote
from calibrant._logits import from_logits
from calibrant._losses import LossLike, resolve
from calibrant._models.logit_map import LogitMap
from calibrant._models.table import Saved
from calibrant._scores import Origin, Scores
from calibrant._storage import State
from calibrant.hf import _network
from calibrant.hf._sequences import FirstTokens
from calibrant.hf._windows import batches, windows

_LONGEST_DEFAULT_WINDOW = 2048


class LanguageModel(Saved):
    """A causal language model for `calibrant.score`, which takes each text as a document and scores its tokens.

    `model` is a hub id, a folder, or a loaded network together with its `tokenizer`. A loaded network keeps its type
    and, by default, its device. Others are loaded in `dtype`, by default onto a CUDA GPU if there is one.

    `window` is the most tokens that the network sees at once, by default its context length up to 2,048; longer
    documents move on by `stride`, by default half a window. `start_token` begins every window: "auto" is the
    tokenizer's beginning or else end token, and with None a document's first token is not scored. Logits are divided
    by `temperature`. Code from a model's repository runs only with `trust_remote_code`.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        device: str | None = None,
        dtype: str = "float32",
        batch_size: int | None = None,
        window: int | None = None,
        stride: int | None = None,
        start_token: str | int | None = "auto",
        temperature: float = 1.0,
        trust_remote_code: bool = False,
    ) -> None:
        if not 0 < temperature < math.inf:
            raise CalibrantError(f"temperature is {temperature}; give a positive number")
        for name, value in (("batch_size", batch_size), ("window", window), ("stride", stride)):
            check_whole(name, 1 if value is None else value)
        self._name = os.fspath(model) if isinstance(model, str | os.PathLike) else str(model.name_or_path)
        if isinstance(model, str | os.PathLike):
            model, own = _network.load(self._name, dtype, trust_remote_code)
            tokenizer = own if tokenizer is None else tokenizer
            device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        elif tokenizer is None:
            raise CalibrantError("a loaded network needs its tokenizer: LanguageModel(network, tokenizer)")
        elif dtype not in ("float32", str(model.dtype).removeprefix("torch.")):
            raise CalibrantError(f"a loaded network keeps its type, {model.dtype}; convert it with network.to(...)")
        try:
            self._network = model.to(device) if device else model
        except (RuntimeError, AssertionError) as error:
            raise CalibrantError(f"cannot use the device {quote(device)} ({first_line(error)}); try cpu") from error
        self._tokenizer, self._batch_size, self._temperature = tokenizer, batch_size, temperature
        self._maps: tuple[LogitMap, ...] = ()
        self._notes: tuple[str, ...] = ()
        self._advance: Callable[[float], object] = lambda characters: None
        context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf
        self._window = window or int(min(context, _LONGEST_DEFAULT_WINDOW))
        self._stride = stride or max(self._window // 2, 1)
        if not self._stride <= self._window <= context:
            raise CalibrantError(
                f"stride is {self._stride} and window is {self._window}; "
                f"keep stride <= window <= {context}, the model's context"
            )
        self._start = self._start_id(start_token)

    def __repr__(self) -> str:
        return f"LanguageModel({self._name!r})"

    def first_tokens(self, k: int) -> FirstTokens:
        """The model of a text's first `k` tokens as one outcome, which is audited against its own samples."""
        return FirstTokens(self, k)

    def _start_id(self, token: str | int | None) -> int | None:
        tokenizer = self._tokenizer
        if token is None:
            return None
        found = token if isinstance(token, int) else tokenizer.get_vocab().get(token)
        if token == "auto":
            found = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        if found is None or not 0 <= found < self._network.get_input_embeddings().weight.shape[0]:
            raise CalibrantError(f"{self._name} has no start token {quote(token)}; name one of its tokens, or none")
        return int(found)

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Without dropout or gradients, leaving a network that is being trained as it was."""
        modes = [(module, module.training) for module in self._network.modules()]
        self._network.eval()
        try:
            with torch.no_grad():
                yield
        except torch.OutOfMemoryError as error:
            raise CalibrantError("the device ran out of memory; lower the batch size or the window") from error
        finally:
            for module, training in modes:
                module.training = training

    @property
    def _accelerated(self) -> bool:
        return bool(self._network.device.type != "cpu")

    @cached_property
    def _logits(self) -> _network.Logits:
        return _network.Logits(self._network, self._name)

    def _adjusted(self, logits: torch.Tensor) -> torch.Tensor:
        """Logits after the temperature and any calibration maps."""
        if self._temperature != 1:
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) / self._temperature
        for mapping in self._maps:
            logits = mapping(logits)
        return logits

    def _with_map(self, mapping: LogitMap) -> LanguageModel:
        mapped = copy.copy(self)
        mapped._maps = (*self._maps, mapping)
        return mapped

    @property
    def logit_map(self) -> LogitMap | None:
        """The map that `calibrate` fitted, if it made this model."""
        return self._maps[-1] if self._maps else None

    def _calibrated(self, texts: Array, temperature_only: bool, rng: Seed) -> LanguageModel:
        pairs = ((logits, targets) for logits, targets, _ in self._chunks(self._encode(texts)[0]))
        return self._with_map(LogitMap.fit(pairs, temperature_only=temperature_only, rng=rng))

    def _state(self) -> State:
        name = os.path.abspath(self._name) if os.path.isdir(self._name) else self._name
        maps = [mapping._state()[0] for mapping in self._maps]
        return {"kind": "language-model", "settings": {**self._settings(), "model": name}, "maps": maps}, {}

    @cached_property
    def _fingerprint(self) -> str:
        return _network.fingerprint(self._network, self._tokenizer)

    def _expect(self, saved: dict[str, Any]) -> None:
        """Warn, now and with every result, if these are not the weights that a saved map was fitted to."""
        own = self._settings()
        if own["dtype"] == saved["dtype"] and own["weights"] != saved["weights"]:
            self._notes = (
                f"The map was fitted to other weights than {self._name} has now. If you changed them in memory, "
                "save them to a folder and calibrate that, or pass the model: load(path, model=...).",
            )
            warnings.warn(self._notes[0], stacklevel=4)

    def _settings(self) -> dict[str, Any]:
        """All that decides the scores."""
        return {
            "model": self._name,
            "weights": self._fingerprint,
            "dtype": str(self._network.dtype).removeprefix("torch."),
            "window": self._window,
            "stride": self._stride,
            "start_token": self._start,
            "temperature": self._temperature,
            **({"maps": [mapping.slopes for mapping in self._maps]} if self._maps else {}),
        }

    def _encode(self, texts: Array) -> tuple[list[list[int]], list[list[str]]]:
        """Each text's token ids, and the pieces of the text that they cover, which join up to it exactly."""
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                raise CalibrantError(f"outcomes[{index}] is {quote(text)}; a language model scores strings")
        fast = getattr(self._tokenizer, "is_fast", False)
        try:
            coded = self._tokenizer(
                list(texts),
                add_special_tokens=False,
                split_special_tokens=True,
                return_offsets_mapping=fast,
                verbose=False,
            )
        except TypeError as error:
            raise CalibrantError("a text is not valid Unicode (it holds a lone surrogate); mend it") from error
        pieces = []
        for row, (text, ids) in enumerate(zip(texts, coded["input_ids"], strict=True)):
            ends = [end for _, end in coded["offset_mapping"][row][:-1]] if fast else [len(text)] * (len(ids) - 1)
            cuts = np.maximum.accumulate([0, *ends, len(text)]).tolist()
            pieces.append([text[start:end] for start, end in pairwise(cuts)] if ids else [])
        size = self._network.get_input_embeddings().weight.shape[0]
        if (top := max((max(ids, default=0) for ids in coded["input_ids"]), default=0)) >= size:
            raise CalibrantError(
                f"the tokenizer gave id {top}, but the model's ids end at {size - 1}; use its own tokenizer"
            )
        return coded["input_ids"], pieces

    def _chunks(self, sequences: list[list[int]]) -> Iterator[tuple[torch.Tensor, Array, Array]]:
        """Logits and targets for every scored token of the sequences, with the rows where they belong."""
        whole = [np.array(ids if self._start is None else [self._start, *ids], np.int64) for ids in sequences]
        targets = np.concatenate([sequence[1:] for sequence in whole])
        if not len(targets):
            raise CalibrantError("the texts have no token to score; give texts that are not empty")
        firsts = np.cumsum([0, *(len(sequence[1:]) for sequence in whole)])
        items = [
            item
            for sequence, first in zip(whole, firsts, strict=False)
            for item in windows(sequence, first, self._window, self._stride, restart=self._start is not None)
        ]
        with self._running():
            budget = 8192 if self._accelerated and self._logits.chunked else 1024
            for tokens, wanted, rows in batches(items, self._batch_size, budget):
                for logits in self._logits(torch.from_numpy(tokens), torch.from_numpy(wanted)):
                    own, rows = rows[: len(logits)], rows[len(logits) :]
                    yield self._adjusted(logits), targets[own], own

    def _score_tokens(
        self, texts: Array, documents: Any, spectrum: bool, losses: LossLike | Iterable[LossLike]
    ) -> Scores:
        labels = np.arange(len(texts)) if documents is None else as_labels(documents, "documents")
        sequences, pieces = self._encode(texts)
        pieces = [row[self._start is None :] for row in pieces]
        lengths = np.array([len(row) for row in pieces])
        owner = np.repeat(check_length(labels, "documents", len(texts)), lengths)
        order, wanted, characters = [], resolve(losses), sum(map(len, texts))

        def parts() -> Iterator[Scores]:
            for logits, targets, rows in self._chunks(sequences):
                order.append(rows)
                yield from_logits(logits, targets, documents=owner[rows], spectrum=spectrum, losses=wanted)
                self._advance(characters * len(rows) / len(owner))

        scores = Scores.concat(parts())._rows(np.argsort(np.concatenate(order)))
        text = np.array([piece for row in pieces for piece in row], object)
        checks = np.zeros(len(text))
        checks[(np.cumsum(lengths) - lengths)[lengths > 0]] = [digest(item) for item in texts[lengths > 0]]
        sizes = np.fromiter(map(len, map(encode, text)), np.float64, len(text))
        notes = self._notes + ("Some texts have no token to score, and are left out.",) * (not lengths.all())
        columns = {**scores._columns, "text": text, "nbytes": sizes, "digest:text": checks}
        return Scores._of(columns, scores._spectrum, Origin(notes, settings=self._settings()))
