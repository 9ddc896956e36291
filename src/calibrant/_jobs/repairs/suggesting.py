"""The `calibrant calibrate` command for a source that would gain from it."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping

from calibrant._analysis.calibration.cost import is_miscalibrated_by_class, is_worth_repair
from calibrant._base.options import OptionGroup
from calibrant._core.results import ModelResult
from calibrant._files.open.streams import open_input
from calibrant._files.scores import saved_scores
from calibrant._jobs.plan import Plan
from calibrant._jobs.sources import Source
from calibrant._report.formatting import sanitise

_FLOOR = "1e-8"  # the least probability that is suggested for a model that gave some outcome 0


def suggest_repairs(models: Mapping[str, ModelResult], sources: list[Source], plan: Plan) -> dict[str, str]:
    """Return, by the model's name, the command that repairs each model that would gain from it."""
    return {
        source.name: " ".join(map(_quote_for_shell, _build_command(source, model, plan)))
        for source in sources
        if is_worth_repair(model := models[source.name]) and _can_be_repaired(source, model, plan)
    }


def _quote_for_shell(word: str) -> str:
    """Return an argument as a shell reads it. One with characters that views spell out is written byte by byte."""
    if sanitise(word) == word:
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def _can_be_repaired(source: Source, model: ModelResult, plan: Plan) -> bool:
    """Return whether `calibrate` takes the source as it was evaluated.

    It does not take one that is repaired already, is renormalised or scored by its first tokens, or holds only saved
    scores. Standard input cannot be read again, and a model of whole outcomes must rule out none of the data.
    """
    repaired = source.read_options.map or "maps" in model.settings or plan.evaluation.recalibrate
    if repaired or source.model_options.first_tokens or source.read_options.renormalise or "-" in plan.data:
        return False
    if plan.data:
        if source.saved_header.get("kind") == "calibrated":
            return False
        return source.is_language_model() or not model.zero_probability
    if not os.path.isfile(source.where):
        return False
    with open_input(source.where, source.read_options) as file:
        return not saved_scores.recognises(file)


def _build_command(source: Source, model: ModelResult, plan: Plan) -> Iterator[str]:
    """Yield the words of the command, with the options that the source was evaluated under."""
    yield from ("calibrant", "calibrate", f"./{source.where}" if source.where.startswith("-") else source.where)
    for path in plan.data:
        yield from ("--data", os.fspath(path))
    if plan.data:
        yield from _as_flags(source.model_options.for_source(source.kinds()))
    yield from _as_flags(source.read_options)
    if is_miscalibrated_by_class(model):
        yield "--class-bias"
        for path in plan.evaluation.class_group_files():
            yield from ("--class-groups", os.fspath(path))
    if model.zero_probability and not source.read_options.candidates:
        yield from ("--floor", _FLOOR)
    name = re.sub(r"[^\w.]+", "-", source.name.rpartition("/")[2]).strip("-.") or "model"
    yield from ("-o", f"{name}-calibrated" if plan.data else f"{name}-map")


def _as_flags(group: OptionGroup) -> Iterator[str]:
    """Yield the command-line arguments that give these options."""
    for name, value in group.given().items():
        flag, *opposite = str(group.declared()[name].name).split("/")
        yield opposite[0] if value is False else flag
        if not isinstance(value, bool):
            yield "none" if value is None else ",".join(value) if isinstance(value, tuple) else str(value)
