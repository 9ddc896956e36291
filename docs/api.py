"""Writes api.md from the docstrings: python docs/api.py"""

import importlib
import inspect
from dataclasses import fields, is_dataclass
from pathlib import Path

MODULES = ("calibrant", "calibrant.theory", "calibrant.torch", "calibrant.hf")
RETURNED = {
    "calibrant._analysis.result": ("ModelResult", "LossResult", "Estimate", "Audit", "Bucket", "Excerpt", "Comparison"),
    "calibrant._models.calibration.model": ("CalibratedModel", "Certificate", "Repair"),
    "calibrant._models.fitting": ("FitReport",),
    "calibrant.hf._sequences": ("FirstTokens",),
    "calibrant.theory._checker": ("Finding",),
}
MADE_ELSEWHERE = ("CalibrantError", "Model", "NGram", "Spectrum", "Evaluation", "Bound", "LossCheck")


def signature(function):
    kept = [item for item in inspect.signature(function).parameters.values() if item.name != "self"]
    return str(inspect.Signature([item.replace(annotation=item.empty) for item in kept]))


def prose(thing):
    text, marker, example = inspect.cleandoc(thing.__doc__).partition(">>>")
    return text.strip() + (f"\n\n```python\n{marker}{example}\n```" if marker else "")


def members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("calibrant")]
    for name in dict.fromkeys(name for base in own for name in vars(base) if not name.startswith("_")):
        member = getattr(kind, name)
        if isinstance(member, property) or inspect.isroutine(member):
            call = "" if isinstance(member, property) else signature(member)
            yield f"- `{name}{call}`: " + prose(member).replace("\n\n", "\n").replace("\n", "\n  ")


def entry(name, thing, called):
    parts = [f"### `{name}`", *[f"`{name}{signature(thing)}`" for _ in range(called)], prose(thing)]
    if is_dataclass(thing) and (names := [item.name for item in fields(thing) if not item.name.startswith("_")]):
        parts.append("Attributes: " + ", ".join(f"`{name}`" for name in names) + ".")
    return parts + (["\n".join(found)] if inspect.isclass(thing) and (found := list(members(thing))) else [])


def page():
    parts = [
        "# API reference",
        "Written from the docstrings by `docs/api.py`. `calibrant COMMAND --help` lists the flags.",
    ]
    for module in map(importlib.import_module, MODULES):
        parts += [f"## {module.__name__}", prose(module)]
        for name in module.__all__:
            parts += entry(name, getattr(module, name), name not in MADE_ELSEWHERE)
    parts += ["## What the functions return", "These are not imported or constructed; their attributes are public."]
    for module, names in RETURNED.items():
        for name in names:
            parts += entry(name, getattr(importlib.import_module(module), name), False)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), "utf-8")
