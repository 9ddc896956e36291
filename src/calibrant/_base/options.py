"""Every option of a run, declared once: a field here is a flag of the commands and an argument of `calibrant.run`.

None means that an option was not given. This module imports nothing heavy, as `--help` needs it.
"""

import enum
import math
import numbers
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import Field, dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias, get_args, get_origin

from calibrant._base.errors import CalibrantError, check_integer, quote

PathLike: TypeAlias = str | os.PathLike[str]
TextProtocol: TypeAlias = Literal["documents", "joined", "llama.cpp"]
ValueKind: TypeAlias = Literal["logprob", "nll", "prob", "count", "logits", "positive", "confidence"]
CacheType: TypeAlias = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
Effect: TypeAlias = Literal["input", "scores"]
DOCUMENTS: TextProtocol = "documents"
LANGUAGE_MODEL = "language model"  # a kind of source, beside the name of each back end
SHOWING = "Showing the result"
FORCE_HELP = "Replace a file that Calibrant did not write."
_SLICES, _REFERENCE, _LONG_RUNS = "Slices and classes", "Distance from an original", "Long runs"


class Unset(enum.Enum):
    """Stands for "not given" where None is itself a choice."""

    NOT_GIVEN = enum.auto()


@dataclass(frozen=True)
class Option:
    """The declaration of one option. Its flag, its validation and its place in saved settings follow from this."""

    help: str
    metavar: str | None = None
    name: str | None = None  # the flag, by default the field's name with dashes
    typed: object = None  # the flag's type, by default the field's, with a path as text
    panel: str | None = None  # the title that `--help` lists it under, by default that of its group
    # The limits of a number. One of type int has only `at_least` and `at_most`.
    at_least: float = -math.inf
    above: float = -math.inf
    below: float = math.inf
    at_most: float = math.inf
    sources: tuple[str, ...] = ()  # the kinds of source that take it, if not every model does
    per_model: bool = False  # whether `MODEL,key=value` may set it for one source
    changes: Effect | None = None  # "input" if it changes the tokens that a model sees, "scores" if only its output

    def validate(self, value: object) -> None:
        """Refuse a value that is not among the option's choices, or not within its limits."""
        types = get_args(self.typed) or (self.typed,)
        choices = [choice for part in types if get_origin(part) is Literal for choice in get_args(part)]
        if choices and value not in choices:
            raise CalibrantError(f"{self.name} is {quote(value)}; choose from {', '.join(map(quote, choices))}")
        if int in types:
            check_integer(str(self.name), value, int(max(self.at_least, 0)), self.at_most)  # type: ignore[arg-type]
        if float in types and not self._is_number_within_limits(value):
            limits = {"at least": self.at_least, "above": self.above, "below": self.below, "at most": self.at_most}
            wanted = " and ".join(f"{words} {limit:g}" for words, limit in limits.items() if math.isfinite(limit))
            raise CalibrantError(f"{self.name} is {quote(value)}; give a finite number {wanted}".rstrip())

    def _is_number_within_limits(self, value: object) -> bool:
        if isinstance(value, bool) or not isinstance(value, int | float):
            return False
        return self.at_least <= value <= self.at_most and self.above < value < self.below

    def applies_to(self, kinds: Collection[str]) -> bool:
        """Return whether a source that is of these kinds takes the option."""
        return not self.sources or any(kind in self.sources for kind in kinds)


@cache
def get_option(field: Field[Any]) -> Option:
    """Return the option that a field declares, with its flag's name and type filled in."""
    annotation: Any = field.type
    option: Option = annotation.__metadata__[0]
    # The field is Annotated[type, Option]. One that takes text, or a path, is plain text as a flag.
    typed = str | None if str in get_args(annotation.__origin__) else annotation.__origin__
    return replace(option, name=option.name or "--" + field.name.replace("_", "-"), typed=option.typed or typed)


def as_paths(paths: PathLike | Iterable[PathLike] | None, name: str) -> list[PathLike]:
    """Return one path, or several, as a list. Anything that is not a path is refused."""
    if paths is None:
        return []
    listed = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if not all(isinstance(path, str | os.PathLike) for path in listed):
        raise CalibrantError(f"{name} takes paths, or strings such as 'hf:ID'; for what is in memory use score()")
    return listed


@dataclass(frozen=True, kw_only=True)
class OptionGroup:
    """Options that are passed around together. Each is validated when the group is made."""

    title: ClassVar[str] = "Options"

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is field.default:
                continue
            if isinstance(value, numbers.Real) and not isinstance(value, int | float):  # one of NumPy's numbers
                value = int(value) if isinstance(value, numbers.Integral) else float(value)
            elif isinstance(value, Iterator):
                value = list(value)
            object.__setattr__(self, field.name, value)
            get_option(field).validate(value)

    @classmethod
    def declared(cls) -> dict[str, Option]:
        """Return the group's options by the names of their fields."""
        return {field.name: get_option(field) for field in fields(cls)}

    def given(self) -> dict[str, Any]:
        """Return the values of the options that were given, by name."""
        names = [field.name for field in fields(self) if getattr(self, field.name) is not field.default]
        return {name: getattr(self, name) for name in names}

    def with_defaults(self, defaults: Self) -> Self:
        """Return these options where they were given, and otherwise those of `defaults`."""
        return replace(defaults, **self.given())


@dataclass(frozen=True, kw_only=True)
class ScoringOptions(OptionGroup):
    """What is computed beside each log-probability while a model is scored or a file is read."""

    title = "Judging"

    losses: Annotated[
        Any,
        Option(
            "A loss from `calibrant losses`, or your own as FILE.py:NAME. Repeat for more.",
            "NAME",
            name="--loss",
            typed=list[str] | None,
        ),
    ] = None
    metrics: Annotated[
        str | Iterable[str] | None,
        Option(
            "accuracy, top:K, mrr, ndcg:K, brier, ece, exact, column:NAME, bits-per-byte, kl, total-variation or "
            "top1-agreement. Repeat for more.",
            "NAME",
            name="--metric",
            typed=list[str] | None,
        ),
    ] = None
    by: Annotated[
        str | Iterable[str] | None,
        Option(
            "Slice by a field of the data, or by file, position or class. Repeat for more.",
            "FIELD",
            typed=list[str] | None,
            panel=_SLICES,
        ),
    ] = None
    reference: Annotated[
        PathLike | None,
        Option(
            "Also give the KL from this: a model, its kept scores, logits, or llama.cpp's base file.",
            "[NAME=]REF",
            panel=_REFERENCE,
        ),
    ] = None
    sketch: Annotated[
        int | str | None,
        Option("A reference's entries for each token. By default 272; all is exact.", "N|all", panel=_REFERENCE),
    ] = None
    seed: Annotated[
        int,
        Option(
            "The seed of a sketch, of --recalibrate's folds and of --until-settled's order.",
            panel=_LONG_RUNS,
            at_least=0,
        ),
    ] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reference is not None:
            as_paths([self.reference], "reference")  # refuses what is not a path


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions(OptionGroup):
    """How scores are judged, and where the result goes."""

    title = ScoringOptions.title

    rank_by: Annotated[
        str | None, Option("The loss or metric that leads the ranking, and that the gates judge.", "NAME")
    ] = None
    recalibrate: Annotated[bool, Option("Judge each model after a map that is cross-fitted by document.")] = False
    confidence: Annotated[float, Option("The level of the intervals.", above=0, below=1)] = 0.95
    # With more than 1,024, a bucket would be narrower than a cell of the spectrum.
    buckets: Annotated[int, Option("Buckets for calibrated losses.", at_least=2, at_most=1024)] = 32
    tolerance: Annotated[float, Option("How far observed / expected may be from 1.", above=0, below=1)] = 0.1
    class_groups: Annotated[
        PathLike | Mapping[Any, object] | None,
        Option("A table of class and group, in place of groups by expected frequency.", "FILE", panel=_SLICES),
    ] = None
    report: Annotated[
        PathLike | Iterable[PathLike] | None,
        Option("Also write .html, .md, .tex, .csv or .json.", "FILE", typed=list[Path] | None, panel=SHOWING),
    ] = None

    excerpts: Annotated[
        bool | None,
        Option(
            "Whether reports quote the data. By default .md and .tex do not.",
            name="--excerpts/--no-excerpts",
            panel=SHOWING,
        ),
    ] = None
    force: Annotated[bool, Option(FORCE_HELP, panel=SHOWING)] = False

    def class_group_files(self) -> list[PathLike]:
        """Return the file that `class_groups` names, as a list that is empty if it names none."""
        return [self.class_groups] if isinstance(self.class_groups, str | os.PathLike) else []


class Margin(NamedTuple):
    """How much worse a model may be."""

    value: float  # in the metric's units, or a share such as 0.01 if it `is_relative`
    is_relative: bool

    @classmethod
    def parse(cls, given: object, flag: str) -> Self:
        """Return the margin that a number or a percentage stands for, and refuse anything else."""
        text = str(given).strip()
        try:
            value = float(text.removesuffix("%"))
        except ValueError:
            value = math.nan
        if not 0 <= value < math.inf:
            raise CalibrantError(
                f"{flag} is {quote(given)}; give a number of at least 0, such as 0.01, or a percentage, such as 1%"
            )
        return cls(value / 100, is_relative=True) if text.endswith("%") else cls(value, is_relative=False)

    def __str__(self) -> str:
        return f"{100 * self.value:g}%" if self.is_relative else f"{self.value:g}"


@dataclass(frozen=True, kw_only=True)
class GateOptions(OptionGroup):
    """The checks that make a run pass or fail."""

    title = "Gates for CI (a failure exits with 1)"

    require_no_worse: Annotated[
        float | str | None,
        Option(
            "Pass only if each source is shown to be within this of the first: a loss, or 1% of perplexity or of a "
            "classifier's loss.",
            "MARGIN",
        ),
    ] = None
    fail_if_worse: Annotated[
        float | str | None,
        Option("Fail only if a source is shown to be worse than the first by more than this.", "MARGIN"),
    ] = None
    fail_if_miscalibrated: Annotated[bool, Option("Fail if a source other than the baseline is miscalibrated.")] = False
    max_kl: Annotated[
        float | str | None,
        Option("Fail unless every source's KL from the reference is shown to be below this.", "MARGIN"),
    ] = None
    every_slice: Annotated[bool, Option("Hold each slice of --by to the gates too.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        margins = self.margins()
        if "max-kl" in margins and not margins["max-kl"].value:
            raise CalibrantError("--max-kl is 0; give a number above 0, such as 0.01, or a percentage, such as 1%")
        if self.every_slice and not margins and not self.fail_if_miscalibrated:
            raise CalibrantError("--every-slice holds slices to a gate; give one, such as --require-no-worse 1%")

    def margins(self) -> dict[str, Margin]:
        """Return the margin of each gate that has one, by the gate's flag without its dashes in front."""
        given = {"fail-if-worse": self.fail_if_worse, "max-kl": self.max_kl, "require-no-worse": self.require_no_worse}
        return {gate: Margin.parse(value, f"--{gate}") for gate, value in given.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class StoppingOptions(OptionGroup):
    """Stopping a run early, and carrying one on later."""

    title = _LONG_RUNS

    until_settled: Annotated[bool, Option("Score in random order, and stop once the ranking is settled.")] = False
    margin: Annotated[float, Option("With --until-settled: a difference too small to matter.", at_least=0)] = 0.0
    checkpoint: Annotated[
        PathLike | None, Option("With --data: keep shards here, and carry on from them.", "FOLDER")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.margin and not self.until_settled:
            raise CalibrantError(
                "--margin goes with --until-settled; for a gate use --fail-if-worse MARGIN or --require-no-worse MARGIN"
            )
        if self.checkpoint is not None:
            as_paths([self.checkpoint], "--checkpoint")  # refuses what is not a path


_ANY_LM, _HF, _GGUF = (LANGUAGE_MODEL,), ("hf",), ("gguf",)  # values of `sources`: any language model, or one back end
_RUNTIME_SETTING: dict[str, Any] = {"sources": _GGUF, "per_model": True, "changes": "scores"}


@dataclass(frozen=True, kw_only=True)
class ModelOptions(OptionGroup):
    """How to run a model. What is not given is as a saved model was fitted, and otherwise the default."""

    title = "Running models"

    protocol: Annotated[
        TextProtocol | None,
        Option(
            "Language models: each text apart (the default), the transformers guide's way, or llama-perplexity's.",
            sources=_ANY_LM,
            changes="input",
        ),
    ] = None
    score: Annotated[
        Literal["replies", "all"] | None,
        Option(
            "Language models: of conversations and completions, score only the replies (the default), or all.",
            sources=_ANY_LM,
            changes="input",
        ),
    ] = None
    window: Annotated[
        int | None,
        Option(
            "Language models: the most tokens seen at once. By default the context; for plain text up to 2048.",
            at_least=1,
            sources=_ANY_LM,
            per_model=True,
            changes="input",
        ),
    ] = None
    stride: Annotated[
        int | None,
        Option(
            "Language models: new tokens in each later window. By default half a window.",
            at_least=1,
            sources=_ANY_LM,
            per_model=True,
            changes="input",
        ),
    ] = None
    start_token: Annotated[
        str | int | Unset | None,
        Option(
            "Language models: what begins each window; auto (the default), none or a token.",
            sources=_ANY_LM,
            per_model=True,
            changes="input",
        ),
    ] = Unset.NOT_GIVEN
    chat_template: Annotated[
        PathLike | None,
        Option(
            "Language models: a Jinja file, in place of the model's own.",
            "FILE",
            sources=_ANY_LM,
            per_model=True,
            changes="input",
        ),
    ] = None
    temperature: Annotated[
        float | None,
        Option(
            "Language models: divide the logits by this. By default 1.",
            above=0,
            sources=_ANY_LM,
            per_model=True,
            changes="scores",
        ),
    ] = None
    first_tokens: Annotated[
        int | None,
        Option(
            "Language models: judge each document's first so many tokens as one outcome.", at_least=1, sources=_ANY_LM
        ),
    ] = None
    device: Annotated[
        str | None,
        Option(
            "hf: cpu, cuda, cuda:1, mps, or auto for all there are. By default a CUDA GPU if any.",
            sources=_HF,
            per_model=True,
        ),
    ] = None
    dtype: Annotated[
        str | None,
        Option("hf: float32 (default), bfloat16, float16 or float64.", sources=_HF, per_model=True, changes="scores"),
    ] = None
    revision: Annotated[
        str | None, Option("hf: a branch, tag or commit on the hub.", sources=_HF, per_model=True, changes="scores")
    ] = None
    batch_size: Annotated[int | None, Option("hf: windows in a batch.", at_least=1, sources=_HF, per_model=True)] = None
    trust_remote_code: Annotated[bool, Option("hf: run code from the model's repository.", sources=_HF)] = False
    threads: Annotated[
        int | None,
        Option("GGUF: CPU threads. By default one for each processor.", at_least=1, sources=_GGUF, per_model=True),
    ] = None
    # The back end records the number that it ended up with, so a saved model does not ask for a GPU that is not there.
    gpu_layers: Annotated[
        int | None,
        Option(
            "GGUF: layers on the GPU. By default all, if llama.cpp was built for one.", sources=_GGUF, per_model=True
        ),
    ] = None
    cache_type: Annotated[
        CacheType | None, Option("GGUF: the type of the cache of keys and values.", "TYPE", **_RUNTIME_SETTING)
    ] = None
    cache_type_k: Annotated[CacheType | None, Option("GGUF: that of the keys alone.", "TYPE", **_RUNTIME_SETTING)] = (
        None
    )
    cache_type_v: Annotated[CacheType | None, Option("GGUF: that of the values alone.", "TYPE", **_RUNTIME_SETTING)] = (
        None
    )
    flash_attention: Annotated[
        bool | None,
        Option(
            "GGUF: whether to use flash attention. By default only if the values are quantised.",
            name="--flash-attention/--no-flash-attention",
            **_RUNTIME_SETTING,
        ),
    ] = None
    lora: Annotated[PathLike | None, Option("GGUF: a LoRA adapter.", "FILE", **_RUNTIME_SETTING)] = None
    samples: Annotated[
        int | None, Option("Draws from the model, where its spectrum is estimated.", at_least=1, changes="scores")
    ] = None

    @classmethod
    def names_that_change(cls, effect: Effect) -> list[str]:
        """Return the names of the options that change a model's "input", or else those that change only "scores"."""
        return [name for name, option in cls.declared().items() if option.changes == effect]

    def settings(self, effect: Effect) -> dict[str, Any]:
        """Return the given options that change the "input" or the "scores". Checkpoints and references compare them."""
        names = self.names_that_change(effect)
        return {name: value for name, value in self.given().items() if name in names}

    def for_source(self, kinds: Collection[str]) -> Self:
        """Return only the options that a source of these kinds takes."""
        options = self.declared()
        return type(self)(**{name: value for name, value in self.given().items() if options[name].applies_to(kinds)})


@dataclass(frozen=True, kw_only=True)
class ReadOptions(OptionGroup):
    """How to read files. Where an option is not given, go by the file, and stop where that is ambiguous."""

    title = "Reading files"

    format: Annotated[str | None, Option("The format, if it is not recognised.")] = None
    column: Annotated[str | None, Option("The column of scores.")] = None
    values: Annotated[
        ValueKind | None,
        Option(
            "What that column holds. Of two classes, positive is the probability of 1, and confidence of the likelier."
        ),
    ] = None
    log_base: Annotated[Literal["e", "2", "10"] | None, Option("The base of its logarithms.")] = None
    text_column: Annotated[str | None, Option("The column of outcomes, or of true labels.")] = None
    prompt_column: Annotated[str | None, Option("Language models: the column of prompts or instructions.")] = None
    completion_column: Annotated[str | None, Option("Language models: the column of the replies to score.")] = None
    document_column: Annotated[
        str | None, Option("The column that groups correlated rows, or several, as in file,id.", "NAME|none")
    ] = None
    mask_column: Annotated[
        str | None, Option("The column that is 1 where a row counts, or not:NAME for 0.", "NAME|none")
    ] = None
    weight_column: Annotated[
        str | None, Option("The column of counts of draws, or none to count each row once.", "NAME|none")
    ] = None
    sample_weight: Annotated[
        str | None, Option("A column of weights that change the means, and do not count as more data.", "COLUMN")
    ] = None
    soft_labels: Annotated[
        str | None, Option("The start of the names of the columns that hold each class's share of the label.", "PREFIX")
    ] = None
    candidates: Annotated[
        str | None,
        Option("Rows that share this column are one choice among their items, each with a score.", "COLUMN"),
    ] = None
    item_column: Annotated[str | None, Option("With --candidates: the column of items.", "NAME|none")] = None
    sheet: Annotated[str | None, Option("The sheet of a workbook that has several.", "NAME")] = None
    decimal: Annotated[Literal[".", ","] | None, Option("The decimal mark.")] = None
    total_row: Annotated[
        Literal["drop", "keep"] | None, Option("What to do with a last row that looks like a total.")
    ] = None
    zeros: Annotated[
        Literal["drop", "keep"] | None, Option("What to do with log-probabilities of 0 that look like placeholders.")
    ] = None
    spaces: Annotated[Literal["drop", "keep"] | None, Option("What to do with spaces around an outcome.")] = None
    labels_from: Annotated[
        int | None, Option("The label of the first class, where labels are positions.", "0|1", at_least=0, at_most=1)
    ] = None
    shift: Annotated[
        bool | None,
        Option("Whether logits predict the target of the next position, not their own.", name="--shift/--no-shift"),
    ] = None
    max_tokens: Annotated[
        int | None, Option("The max_tokens of requests that echo their prompts, if they have no usage.", at_least=0)
    ] = None
    encoding: Annotated[str | None, Option("The text encoding, if not UTF-8.")] = None
    targets: Annotated[
        PathLike | None, Option("The true labels: a table that is joined on id or custom_id, or an .npy.", "TABLE")
    ] = None
    choices: Annotated[
        str | Iterable[str] | None,
        Option("The classes among a response's top_logprobs. By default the labels that occur.", "A,B,C"),
    ] = None
    map: Annotated[
        PathLike | None, Option("A saved map to apply to logits. For one source only, write FILE,map=MAP.")
    ] = None
    renormalise: Annotated[bool, Option("Score lm-eval's gold choice among the choices, and audit it.")] = False

    def __post_init__(self) -> None:
        # From Python the base may come as a number.
        if self.log_base in (2, 10):  # type: ignore[comparison-overlap]
            object.__setattr__(self, "log_base", f"{self.log_base:g}")
        if self.choices is not None and not isinstance(self.choices, str):
            object.__setattr__(self, "choices", tuple(map(str, self.choices)))
        super().__post_init__()

    def list_choices(self) -> list[str]:
        """Return the classes that `choices` names, which may be none."""
        choices = self.choices.split(",") if isinstance(self.choices, str) else self.choices or ()
        return [choice.strip() for choice in choices]

    def refuse_unused(self, used: Collection[str]) -> None:
        """Refuse an option that was given, and that is not among those `used` in reading any of a run's files."""
        for name in self.given():
            if name not in used:
                flag, *opposite = str(self.declared()[name].name).split("/")
                value = getattr(self, name)
                given = f"{flag} {quote(value)}" if not isinstance(value, bool) else flag if value else opposite[0]
                raise CalibrantError(f"{given} applies to none of these files; check it, or leave it out")


@dataclass(frozen=True, kw_only=True)
class ClusterOptions(OptionGroup):
    """Where shards run. With neither option, they run in this process."""

    title = _LONG_RUNS

    workers: Annotated[
        int | None, Option("Start this many worker processes on this machine.", at_least=1, at_most=1024)
    ] = None
    scheduler: Annotated[str | None, Option("Use the Dask scheduler at this address.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.workers is not None and self.scheduler is not None:
            raise CalibrantError("give --workers to start a local cluster or --scheduler to use one, not both")
