"""What a run is to do. This module imports nothing heavy, as `--help` needs it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self, TypeAlias

from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import (
    ClusterOptions,
    EvaluationOptions,
    GateOptions,
    ModelOptions,
    OptionGroup,
    PathLike,
    ReadOptions,
    ScoringOptions,
    StoppingOptions,
    as_paths,
)
from calibrant._files.scores.formats import list_formats

Sources: TypeAlias = PathLike | Iterable[PathLike] | Mapping[str, PathLike]


@dataclass(frozen=True)
class Plan:
    """The sources, the data and every group of options. Options that do not go together are refused here."""

    sources: Sources
    data: list[PathLike]  # empty if the sources are files of scores
    scoring: ScoringOptions
    evaluation: EvaluationOptions
    gates: GateOptions
    stopping: StoppingOptions
    model: ModelOptions
    read: ReadOptions
    cluster: ClusterOptions

    @classmethod
    def groups(cls) -> dict[str, type[OptionGroup]]:
        """Return the class of each group of options, by the name of its field."""
        kinds = {field.name: field.type for field in fields(cls)}
        return {name: kind for name, kind in kinds.items() if isinstance(kind, type) and issubclass(kind, OptionGroup)}

    @classmethod
    def of(cls, sources: Sources, data: PathLike | Iterable[PathLike] | None, **options: Any) -> Self:
        """Return a plan from single options, each of which goes to the group that declares it."""
        groups: dict[str, Any] = {
            name: group(**{key: options[key] for key in group.declared() if key in options})
            for name, group in cls.groups().items()
        }
        files = as_paths(data, "data")
        if data is not None and not files:
            raise CalibrantError("data is empty; give a path or a list of paths")
        return cls(sources, files, **groups)

    def __post_init__(self) -> None:
        if self.read.format not in (None, *list_formats()):
            raise CalibrantError(f"--format is {quote(self.read.format)}; choose from {', '.join(list_formats())}")
        if self.stopping.until_settled and not self.data:
            raise CalibrantError("--until-settled scores models, so it needs --data")
        if self.stopping.checkpoint is not None and (self.stopping.until_settled or not self.data):
            raise CalibrantError("--checkpoint needs --data, and does not go with --until-settled")
        if self.evaluation.recalibrate and (self.stopping.until_settled or self.stopping.checkpoint is not None):
            raise CalibrantError(
                "--recalibrate fits to all the data first, so it takes no --until-settled or --checkpoint"
            )
        if self.read.choices is not None and self.read.targets is None:
            raise CalibrantError("--choices are judged against true labels; give those with --targets TABLE")
        if not self.evaluation.report and (self.evaluation.excerpts is not None or self.evaluation.force):
            raise CalibrantError("--excerpts, --no-excerpts and --force are for reports; give one with --report FILE")
        if self.scoring.sketch is not None and self.scoring.reference is None:
            raise CalibrantError("--sketch is the size of a reference; give one with --reference")
        if self.gates.max_kl is not None and self.scoring.reference is None and self.data:
            raise CalibrantError("--max-kl needs a model to measure from; give one with --reference")
        if not self.data and (given := self.model.given()):
            flag = self.model.declared()[next(iter(given))].name
            raise CalibrantError(f"options for running models, such as {flag}, need --data; files hold finished scores")
