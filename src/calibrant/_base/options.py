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
G = TypeVar("G", bound="Group")
TextProtocol: TypeAlias = Literal["documents", "joined", "llama.cpp"]
PROTOCOLS: tuple[TextProtocol, ...] = get_args(TextProtocol)
DOCUMENTS = PROTOCOLS[0]
_WHERE, _LONG = "Slices and classes", "Long runs"


class Unset(enum.Enum):
    """Stands for "not given" where None is itself a choice."""

    NOT_GIVEN = enum.auto()


@dataclass(frozen=True)
class Flag:
    """How an option appears on the command line. By default its name and type are the field's, and a path is text."""

    help: str
    metavar: str | None = None
    name: str | None = None
    typed: object = None
    per_model: bool = False  # whether `MODEL,key=value` may set it


def flag_of(field: Field[Any]) -> Flag:
    """The flag that a field declares, with its name and type filled in."""
    declared: Any = field.type
    flag: Flag = declared.__metadata__[0]
    typed = str | None if str in get_args(declared.__origin__) else declared.__origin__
    return replace(flag, name=flag.name or "--" + field.name.replace("_", "-"), typed=flag.typed or typed)


@dataclass(frozen=True, kw_only=True)
class Group:
    title: ClassVar[str] = "Options"  # under which `--help` lists them

    def part(self, kind: type[G]) -> G:
        """Only the options of one of the groups that this one inherits."""
        return kind(**{field.name: getattr(self, field.name) for field in fields(kind)})

    def over(self, other: Self) -> Self:
        """These options where they were given, and otherwise the other's."""
        given = (field.name for field in fields(self) if getattr(self, field.name) is not field.default)
        return replace(other, **{name: getattr(self, name) for name in given})


@dataclass(frozen=True, kw_only=True)
class Judging(Group):
    title = "Judging"

    confidence: Annotated[float, Flag("The level of the intervals.")] = 0.95
    buckets: Annotated[int, Flag("Buckets for calibrated losses.")] = 32
    tolerance: Annotated[float, Flag("How far observed / expected may be from 1.")] = 0.1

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
class Outputs(Group):
    title = "Showing the result"

    report: Annotated[
        PathLike | Iterable[PathLike] | None,
        Flag("Also write .html, .md, .tex, .csv or .json.", "FILE", typed=list[Path] | None),
    ] = None


@dataclass(frozen=True, kw_only=True)
class Gates(Group):
    title = "Gates for CI (a failure exits with 1)"

    require_no_worse: Annotated[
        float | str | None,
        Flag(
            "Pass only if each source is shown to be within this of the first: a loss, or 1% of perplexity.", "MARGIN"
        ),
    ] = None
    fail_if_worse: Annotated[
        float | None,
        Flag("Fail only if a source is shown to be worse than the first by more than this.", "MARGIN"),
    ] = None
    fail_if_miscalibrated: Annotated[bool, Flag("Fail if a source other than the baseline is miscalibrated.")] = False
    max_kl: Annotated[
        float | None, Flag("Fail unless every source's KL from the reference is shown to be below this.", "NATS")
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
class Referencing(Group):
    title = "Distance from an original"

    reference: Annotated[
        PathLike | None,
        Flag("Also give the KL from this: a model, its kept scores, logits, or llama.cpp's base file.", "[NAME=]REF"),
    ] = None
    sketch: Annotated[
        int | Literal["all"] | None,
        Flag("A reference's entries for each token. By default 272; all is exact.", "N|all", typed=str | None),
    ] = None


@dataclass(frozen=True, kw_only=True)
class Slicing(Group):
    title = _WHERE

    by: Annotated[
        str | Iterable[str] | None,
        Flag(
            "Slice by a field of the data, or by file, position or class. Repeat for more.",
            "FIELD",
            typed=list[str] | None,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class Grouping(Group):
    title = _WHERE

    class_groups: Annotated[
        PathLike | Mapping[Any, object] | None,
        Flag("A table of class and group, in place of groups by expected frequency.", "FILE"),
    ] = None

    def group_files(self) -> list[PathLike]:
        return [self.class_groups] if isinstance(self.class_groups, str | os.PathLike) else []


@dataclass(frozen=True, kw_only=True)
class Stopping(Group):
    """Stopping early, and carrying on later."""

    title = _LONG

    until_settled: Annotated[bool, Flag("Score in random order, and stop once the first loss is settled.")] = False
    margin: Annotated[float, Flag("With --until-settled: a difference too small to matter.")] = 0.0
    seed: Annotated[int, Flag("The seed of a sketch, and of the order under --until-settled.")] = 0
    checkpoint: Annotated[
        PathLike | None,
        Flag("With --data: keep shards here, and carry on from them.", "FOLDER"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class Running(Group):
    """How to run a model. What is not given is as a saved model was fitted, and otherwise as in `USUAL`."""

    title = "Running models"

    protocol: Annotated[
        TextProtocol | None,
        Flag("Language models: each text apart (the default), the transformers guide's way, or llama-perplexity's."),
    ] = None
    score: Annotated[
        Literal["replies", "all"] | None,
        Flag("Language models: of conversations and completions, score only the replies (the default), or all."),
    ] = None
    chat_template: Annotated[
        PathLike | None, Flag("Language models: a Jinja file, in place of the model's own.", "FILE", per_model=True)
    ] = None
    batch_size: Annotated[int | None, Flag("Language models: windows in a batch.", per_model=True)] = None
    window: Annotated[
        int | None,
        Flag("Language models: the most tokens seen at once. By default the context, up to 2048.", per_model=True),
    ] = None
    stride: Annotated[
        int | None, Flag("Language models: new tokens in each later window. By default half a window.", per_model=True)
    ] = None
    start_token: Annotated[
        str | int | Unset | None,
        Flag("Language models: what begins each window; auto (the default), none or a token.", per_model=True),
    ] = Unset.NOT_GIVEN
    temperature: Annotated[
        float | None, Flag("Language models: divide the logits by this. By default 1.", per_model=True)
    ] = None
    first_tokens: Annotated[
        int | None, Flag("Language models: judge each document's first so many tokens as one outcome.")
    ] = None
    device: Annotated[
        str | None,
        Flag("hf: cpu, cuda, cuda:1, mps, or auto for all there are. By default a CUDA GPU if any.", per_model=True),
    ] = None
    dtype: Annotated[str | None, Flag("hf: float32 (default), bfloat16, float16 or float64.", per_model=True)] = None
    revision: Annotated[str | None, Flag("hf: a branch, tag or commit on the hub.", per_model=True)] = None
    trust_remote_code: Annotated[bool, Flag("hf: run code from the model's repository.")] = False
    threads: Annotated[int | None, Flag("GGUF: CPU threads. By default one for each processor.", per_model=True)] = None
    gpu_layers: Annotated[
        int | None, Flag("GGUF: layers on the GPU. By default all, if llama.cpp was built for one.", per_model=True)
    ] = None
    samples: Annotated[int | None, Flag("Draws from the model, where its spectrum is estimated.")] = None


USUAL = Running(protocol=DOCUMENTS, score="replies", dtype="float32", start_token="auto", temperature=1.0)


@dataclass(frozen=True, kw_only=True)
class Reading(Group):
    """How to read files. Where an option is not given, go by the file, and stop where that is ambiguous."""

    title = "Reading files"

    format: Annotated[str | None, Flag("The format, if it is not recognised.")] = None
    column: Annotated[str | None, Flag("The column of scores or weights.")] = None
    values: Annotated[
        Literal["logprob", "nll", "prob", "count", "logits", "positive"] | None,
        Flag("What that column holds. positive: a binary classifier's probability of class 1."),
    ] = None
    log_base: Annotated[Literal["e", "2", "10"] | None, Flag("The base of its logarithms.")] = None
    text_column: Annotated[str | None, Flag("The column of outcomes.")] = None
    document_column: Annotated[str | None, Flag("The column that groups correlated rows.")] = None
    weight_column: Annotated[
        str | None, Flag("The column that weights the rows, or none to count each once.", "NAME|none")
    ] = None
    sheet: Annotated[str | None, Flag("The sheet of a workbook that has several.", "NAME")] = None
    decimal: Annotated[Literal[".", ","] | None, Flag("The decimal mark.")] = None
    total_row: Annotated[
        Literal["drop", "keep"] | None, Flag("What to do with a last row that looks like a total.")
    ] = None
    encoding: Annotated[str | None, Flag("The text encoding, if not UTF-8.")] = None
    targets: Annotated[PathLike | None, Flag("An .npy of targets, for an .npy of logits.")] = None
    map: Annotated[
        PathLike | None,
        Flag("A saved map to apply to logits. For one source only, write FILE,map=MAP."),
    ] = None
    renormalise: Annotated[bool, Flag("Score lm-eval's gold choice among the choices, and audit it.")] = False


@dataclass(frozen=True, kw_only=True)
class Workers(Group):
    """Where shards run. With neither, they run in this process."""

    title = _LONG

    workers: Annotated[int | None, Flag("Start this many worker processes on this machine.")] = None
    scheduler: Annotated[str | None, Flag("Use the Dask scheduler at this address.")] = None
