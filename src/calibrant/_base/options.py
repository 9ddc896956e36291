"""Every option of a run, declared once: a field here is a flag of the commands and an argument of `calibrant.run`.

None means that an option was not given. This module imports nothing heavy, as `--help` needs it.
"""

import enum
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import Field, dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias, TypeVar, get_args

from calibrant._base.errors import CalibrantError, check_fraction, check_whole, quote

PathLike: TypeAlias = str | os.PathLike[str]
G = TypeVar("G", bound="OptionGroup")
TextProtocol: TypeAlias = Literal["documents", "joined", "llama.cpp"]
PROTOCOLS: tuple[TextProtocol, ...] = get_args(TextProtocol)
DOCUMENTS = PROTOCOLS[0]
_WHERE, _LONG = "Slices and classes", "Long runs"


class Unset(enum.Enum):
    """Stands for "not given" where None is itself a choice."""

    NOT_GIVEN = enum.auto()


@dataclass(frozen=True)
class Option:
    """How an option appears on the command line. By default its name and type are the field's, and a path is text."""

    help: str
    metavar: str | None = None
    name: str | None = None
    typed: object = None
    per_model: bool = False  # whether `MODEL,key=value` may set it


def option_of(field: Field[Any]) -> Option:
    """The flag that a field declares, with its name and type filled in."""
    declared: Any = field.type
    flag: Option = declared.__metadata__[0]
    typed = str | None if str in get_args(declared.__origin__) else declared.__origin__
    return replace(flag, name=flag.name or "--" + field.name.replace("_", "-"), typed=flag.typed or typed)


@dataclass(frozen=True, kw_only=True)
class OptionGroup:
    title: ClassVar[str] = "Options"  # under which `--help` lists them

    def part(self, kind: type[G]) -> G:
        """Only the options of one of the groups that this one inherits."""
        return kind(**{field.name: getattr(self, field.name) for field in fields(kind)})

    def over(self, other: Self) -> Self:
        """These options where they were given, and otherwise the other's."""
        given = (field.name for field in fields(self) if getattr(self, field.name) is not field.default)
        return replace(other, **{name: getattr(self, name) for name in given})


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions(OptionGroup):
    title = "EvaluationOptions"

    confidence: Annotated[float, Option("The level of the intervals.")] = 0.95
    buckets: Annotated[int, Option("Buckets for calibrated losses.")] = 32
    tolerance: Annotated[float, Option("How far observed / expected may be from 1.")] = 0.1

    def __post_init__(self) -> None:
        check_fraction("confidence", self.confidence)
        check_fraction("tolerance", self.tolerance)
        check_whole("buckets", self.buckets, 2)
        if self.buckets > 1024:
            raise CalibrantError(f"buckets is {self.buckets}; give at most 1024, as buckets must be wider than cells")


class Margin(NamedTuple):
    """How much worse a model may be."""

    value: float  # in the loss's units, or in nats if it is `of_perplexity`
    of_perplexity: bool
    text: str


@dataclass(frozen=True, kw_only=True)
class Outputs(OptionGroup):
    title = "Showing the result"

    report: Annotated[
        PathLike | Iterable[PathLike] | None,
        Option("Also write .html, .md, .tex, .csv or .json.", "FILE", typed=list[Path] | None),
    ] = None


@dataclass(frozen=True, kw_only=True)
class GateOptions(OptionGroup):
    title = "Gates for CI (a failure exits with 1)"

    require_no_worse: Annotated[
        float | str | None,
        Option(
            "Pass only if each source is shown to be within this of the first: a loss, or 1% of perplexity.", "MARGIN"
        ),
    ] = None
    fail_if_worse: Annotated[
        float | None,
        Option("Fail only if a source is shown to be worse than the first by more than this.", "MARGIN"),
    ] = None
    fail_if_miscalibrated: Annotated[bool, Option("Fail if a source other than the baseline is miscalibrated.")] = False
    max_kl: Annotated[
        float | None, Option("Fail unless every source's KL from the reference is shown to be below this.", "NATS")
    ] = None

    def required_margin(self) -> Margin | None:
        if self.require_no_worse is None:
            return None
        text = str(self.require_no_worse).strip()
        try:
            value = float(text.removesuffix("%"))
        except ValueError:
            value = math.nan
        if not 0 <= value < math.inf:
            raise CalibrantError(
                f"--require-no-worse is {quote(self.require_no_worse)}; give a difference in loss that is not "
                "negative, such as 0.01, or a share of perplexity, such as 1%"
            )
        if text.endswith("%"):
            return Margin(math.log1p(value / 100), True, f"{value:g}%")
        return Margin(value, False, f"{value:g}")


@dataclass(frozen=True, kw_only=True)
class Referencing(OptionGroup):
    title = "Distance from an original"

    reference: Annotated[
        PathLike | None,
        Option("Also give the KL from this: a model, its kept scores, logits, or llama.cpp's base file.", "[NAME=]REF"),
    ] = None
    sketch: Annotated[
        int | Literal["all"] | None,
        Option("A reference's entries for each token. By default 272; all is exact.", "N|all", typed=str | None),
    ] = None


@dataclass(frozen=True, kw_only=True)
class Slicing(OptionGroup):
    title = _WHERE

    by: Annotated[
        str | Iterable[str] | None,
        Option(
            "Slice by a field of the data, or by file, position or class. Repeat for more.",
            "FIELD",
            typed=list[str] | None,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class Grouping(OptionGroup):
    title = _WHERE

    class_groups: Annotated[
        PathLike | Mapping[Any, object] | None,
        Option("A table of class and group, in place of groups by expected frequency.", "FILE"),
    ] = None

    def group_files(self) -> list[PathLike]:
        return [self.class_groups] if isinstance(self.class_groups, str | os.PathLike) else []


@dataclass(frozen=True, kw_only=True)
class Stopping(OptionGroup):
    """Stopping early, and carrying on later."""

    title = _LONG

    until_settled: Annotated[bool, Option("Score in random order, and stop once the first loss is settled.")] = False
    margin: Annotated[float, Option("With --until-settled: a difference too small to matter.")] = 0.0
    seed: Annotated[int, Option("The seed of a sketch, and of the order under --until-settled.")] = 0
    checkpoint: Annotated[
        PathLike | None,
        Option("With --data: keep shards here, and carry on from them.", "FOLDER"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ModelOptions(OptionGroup):
    """How to run a model. What is not given is as a saved model was fitted, and otherwise as in `USUAL`."""

    title = "Running models"

    protocol: Annotated[
        TextProtocol | None,
        Option("Language models: each text apart (the default), the transformers guide's way, or llama-perplexity's."),
    ] = None
    score: Annotated[
        Literal["replies", "all"] | None,
        Option("Language models: of conversations and completions, score only the replies (the default), or all."),
    ] = None
    chat_template: Annotated[
        PathLike | None, Option("Language models: a Jinja file, in place of the model's own.", "FILE", per_model=True)
    ] = None
    batch_size: Annotated[int | None, Option("Language models: windows in a batch.", per_model=True)] = None
    window: Annotated[
        int | None,
        Option("Language models: the most tokens seen at once. By default the context, up to 2048.", per_model=True),
    ] = None
    stride: Annotated[
        int | None,
        Option("Language models: new tokens in each later window. By default half a window.", per_model=True),
    ] = None
    start_token: Annotated[
        str | int | Unset | None,
        Option("Language models: what begins each window; auto (the default), none or a token.", per_model=True),
    ] = Unset.NOT_GIVEN
    temperature: Annotated[
        float | None, Option("Language models: divide the logits by this. By default 1.", per_model=True)
    ] = None
    first_tokens: Annotated[
        int | None, Option("Language models: judge each document's first so many tokens as one outcome.")
    ] = None
    device: Annotated[
        str | None,
        Option("hf: cpu, cuda, cuda:1, mps, or auto for all there are. By default a CUDA GPU if any.", per_model=True),
    ] = None
    dtype: Annotated[str | None, Option("hf: float32 (default), bfloat16, float16 or float64.", per_model=True)] = None
    revision: Annotated[str | None, Option("hf: a branch, tag or commit on the hub.", per_model=True)] = None
    trust_remote_code: Annotated[bool, Option("hf: run code from the model's repository.")] = False
    threads: Annotated[int | None, Option("GGUF: CPU threads. By default one for each processor.", per_model=True)] = (
        None
    )
    gpu_layers: Annotated[
        int | None, Option("GGUF: layers on the GPU. By default all, if llama.cpp was built for one.", per_model=True)
    ] = None
    samples: Annotated[int | None, Option("Draws from the model, where its spectrum is estimated.")] = None


USUAL = ModelOptions(protocol=DOCUMENTS, score="replies", dtype="float32", start_token="auto", temperature=1.0)


@dataclass(frozen=True, kw_only=True)
class ReadOptions(OptionGroup):
    """How to read files. Where an option is not given, go by the file, and stop where that is ambiguous."""

    title = "Reading files"

    format: Annotated[str | None, Option("The format, if it is not recognised.")] = None
    column: Annotated[str | None, Option("The column of scores or weights.")] = None
    values: Annotated[
        Literal["logprob", "nll", "prob", "count", "logits", "positive"] | None,
        Option("What that column holds. positive: a binary classifier's probability of class 1."),
    ] = None
    log_base: Annotated[Literal["e", "2", "10"] | None, Option("The base of its logarithms.")] = None
    text_column: Annotated[str | None, Option("The column of outcomes.")] = None
    document_column: Annotated[str | None, Option("The column that groups correlated rows.")] = None
    weight_column: Annotated[
        str | None, Option("The column that weights the rows, or none to count each once.", "NAME|none")
    ] = None
    sheet: Annotated[str | None, Option("The sheet of a workbook that has several.", "NAME")] = None
    decimal: Annotated[Literal[".", ","] | None, Option("The decimal mark.")] = None
    total_row: Annotated[
        Literal["drop", "keep"] | None, Option("What to do with a last row that looks like a total.")
    ] = None
    encoding: Annotated[str | None, Option("The text encoding, if not UTF-8.")] = None
    targets: Annotated[PathLike | None, Option("An .npy of targets, for an .npy of logits.")] = None
    map: Annotated[
        PathLike | None,
        Option("A saved map to apply to logits. For one source only, write FILE,map=MAP."),
    ] = None
    renormalise: Annotated[bool, Option("Score lm-eval's gold choice among the choices, and audit it.")] = False


@dataclass(frozen=True, kw_only=True)
class Workers(OptionGroup):
    """Where shards run. With neither, they run in this process."""

    title = _LONG

    workers: Annotated[int | None, Option("Start this many worker processes on this machine.")] = None
    scheduler: Annotated[str | None, Option("Use the Dask scheduler at this address.")] = None
