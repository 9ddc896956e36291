"""What a run is to do. This module imports nothing heavy, as `--help` needs it."""

import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypeAlias, TypeGuard, get_args, get_origin

from calibrant._base import options
from calibrant._base.errors import CalibrantError, check_whole, quote
from calibrant._base.options import USUAL, ModelOptions, Option, OptionGroup, PathLike, option_of
from calibrant._files.scores.formats import formats

if TYPE_CHECKING:
    from calibrant._core.losses import LossLike

Sources: TypeAlias = PathLike | Iterable[PathLike] | Mapping[str, PathLike]


@dataclass(frozen=True, kw_only=True)
class Losses(OptionGroup):
    title = options.EvaluationOptions.title

    losses: Annotated[
        "LossLike | Iterable[LossLike] | None",
        Option("A loss; repeat for more. See `calibrant losses`.", "NAME", "--loss", list[str] | None),
    ] = None


@dataclass(frozen=True)
class Plan(
    options.Workers,
    options.ReadOptions,
    ModelOptions,
    options.Stopping,
    options.GateOptions,
    options.Outputs,
    options.Grouping,
    options.Slicing,
    options.Referencing,
    options.EvaluationOptions,
    Losses,
):
    """Sources, data, options and the place of running. Options that do not go together are refused here."""

    sources: Annotated[Sources, Option("Files of scores or, with --data, models.", "[NAME=]SOURCE...", typed=list[str])]
    data: Annotated[
        PathLike | Sequence[PathLike] | None,
        Option(
            "Held-out data: lines, a table, JSON Lines or a folder. Repeat for more.",
            "[NAME=]FILE",
            typed=list[str] | None,
        ),
    ] = None

    def __post_init__(self) -> None:
        for field in fields(self):
            if isinstance(value := getattr(self, field.name), numbers.Real) and not isinstance(value, int | float):
                object.__setattr__(
                    self, field.name, int(value) if isinstance(value, numbers.Integral) else float(value)
                )
            elif isinstance(value, Iterator):
                object.__setattr__(self, field.name, list(value))
        if self.log_base in (2, 10):  # type: ignore[comparison-overlap]
            object.__setattr__(self, "log_base", f"{self.log_base:g}")
        super().__post_init__()
        self._check_values()
        if self.until_settled and self.data is None:
            raise CalibrantError("--until-settled scores models, so it needs --data")
        if self.margin and not self.until_settled:
            raise CalibrantError(
                "--margin goes with --until-settled; for a gate use --fail-if-worse MARGIN or --require-no-worse MARGIN"
            )
        if self.checkpoint is not None and (self.until_settled or self.data is None):
            raise CalibrantError("--checkpoint needs --data, and does not go with --until-settled")
        if self.sketch is not None and self.reference is None:
            raise CalibrantError("--sketch is the size of a reference; give one with --reference")
        if self.max_kl is not None and self.reference is None and self.data is not None:
            raise CalibrantError("--max-kl needs a model to measure from; give one with --reference")
        if self.data is None and self.part(ModelOptions).over(USUAL) != USUAL:
            raise CalibrantError("the options for running models need --data; files hold finished scores")

    def _check_values(self) -> None:
        check_whole("--seed", self.seed, 0)
        self.required_margin()
        gate = 0.0 if self.fail_if_worse is None else self.fail_if_worse
        for name, margin in (("--margin", self.margin), ("--fail-if-worse", gate)):
            if isinstance(margin, bool) or not isinstance(margin, int | float):
                raise CalibrantError(f"{name} takes a difference in loss, such as 0 or 0.01")
        if not all(map(_is_path, [*_listed(self.report), *_listed(self.checkpoint)])):
            raise CalibrantError("--report and --checkpoint take paths")
        if self.reference is not None and not _is_path(self.reference):
            raise CalibrantError("reference is a path or a string such as 'hf:ID'; for what is in memory use score()")
        limit = 1.0 if self.max_kl is None else self.max_kl
        if isinstance(limit, bool) or not isinstance(limit, int | float) or not 0 < limit < math.inf:
            raise CalibrantError(f"--max-kl is {quote(limit)}; give a positive number of nats, such as 0.01")
        if not 0 <= self.margin < math.inf:
            raise CalibrantError(f"--margin is {self.margin}; give a difference in loss that is not negative")
        if self.fail_if_worse is not None and not self.fail_if_worse >= 0:
            raise CalibrantError(f"--fail-if-worse is {self.fail_if_worse}; give a margin that is not negative")
        if self.data is not None and not (self.data_files() and all(map(_is_path, self.data_files()))):
            raise CalibrantError("data is not a path or a list of paths; for data in memory use score()")
        for field in fields(self):
            flag, value = option_of(field), getattr(self, field.name)
            choices = formats() if field.name == "format" else _choices(flag.typed)
            if choices and value not in (None, *choices):
                raise CalibrantError(f"{flag.name} is {quote(value)}; choose from {', '.join(map(quote, choices))}")

    def data_files(self) -> list[PathLike]:
        return _listed(self.data)

    def report_paths(self) -> list[Path]:
        return [Path(os.path.expanduser(path)) for path in _listed(self.report)]


@dataclass(frozen=True)
class Saving(options.Workers, options.ReadOptions, ModelOptions, Losses, options.Slicing, options.Referencing):
    """What `calibrant score` is to do."""

    model: str
    data: Sequence[str]
    output: Path
    keep_distribution: bool
    seed: int


def _is_path(value: object) -> TypeGuard[PathLike]:
    return isinstance(value, str | os.PathLike)


def _listed(paths: PathLike | Iterable[PathLike] | None) -> list[PathLike]:
    if paths is None:
        return []
    return list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]


def _choices(typed: object) -> list[str]:
    return [choice for part in get_args(typed) if get_origin(part) is Literal for choice in get_args(part)]
