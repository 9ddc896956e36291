"""Writes api.md from the docstrings: python docs/api.py"""

import ast
import importlib
import inspect
import re
from dataclasses import fields, is_dataclass
from itertools import pairwise
from pathlib import Path

from calibrant._jobs.plan import Plan

MODULES = ("calibrant", "calibrant.theory", "calibrant.torch", "calibrant.hf", "calibrant.gguf", "calibrant.sklearn")
RECORDS = (
    *("Evaluation", "ModelResult", "LossResult", "Estimate", "Audit", "Bucket", "OutcomeShare", "DocumentShare"),
    *("Excerpt", "Rank", "Comparison", "Gate", "Check", "Caveat", "ReferenceResult", "Divergence"),
    *("Slice", "SliceMean", "DocumentDifference", "ClassAudit", "ClassRow"),
    *("Provenance", "ModelSize", "CalibratedModel", "Certificate", "Repair", "FitReport"),
)
# These classes have more members than the manual shows. The others are for Calibrant itself, and are free to change.
WHOLE_OUTCOMES = ("log_prob", "sample", "spectrum", "save")
SHOWN_MEMBERS = {
    "CalibratedModel": ("certificate", "repair", *WHOLE_OUTCOMES),
    "Evaluation": ("to_text", "to_frame", "to_markdown", "to_latex", "to_csv", "report", "to_dict"),
    "FirstTokens": ("log_prob", "sample"),
    "LanguageModel": ("first_tokens", "logit_map", "save"),
    "Loss": ("name", "derivative"),
    "NGram": ("fit", "fit_report", "tempered", *WHOLE_OUTCOMES),
    "Scores": ("logprob", "spectrum", "concat", "save"),
    "Spectrum": ("of", "logprob", "mass", "log_count"),
    "Table": ("outcomes", *WHOLE_OUTCOMES),
}
MADE_ELSEWHERE = ("CalibrantError", "Model", "NGram", "Spectrum", "FirstTokens", "Bound", "LossCheck", "Finding")


def signature(function):
    kept = [item for item in inspect.signature(function).parameters.values() if item.name != "self"]
    return str(inspect.Signature([item.replace(annotation=item.empty) for item in kept]))


def prose(thing):
    """A docstring as Markdown, with its `Args:` as a list and its example in a block."""
    text, marker, example = inspect.cleandoc(thing.__doc__).partition(">>>")
    text = re.sub(r"\n {8}(?=\S)", " ", text.replace("Args:\n", ""))
    text = re.sub(r"^ {4}(\*{0,2}\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return text.strip() + (f"\n\n```python\n{marker}{example}\n```" if marker else "")


def own_classes(kind):
    return [base for base in kind.__mro__ if base.__module__.startswith("calibrant")]


def members(kind):
    public = dict.fromkeys(name for base in own_classes(kind) for name in vars(base) if not name.startswith("_"))
    for name in SHOWN_MEMBERS.get(kind.__name__, public):
        if re.fullmatch(r"set_\w+_request", name):  # scikit-learn adds these, and documents them itself.
            continue
        member = getattr(kind, name, None)
        if isinstance(member, property) or inspect.isroutine(member):
            call = "" if isinstance(member, property) else signature(member)
            yield f"- `{name}{call}`: " + prose(member).replace("\n\n", "\n").replace("\n", "\n  ")


def table(header, rows):
    cells = [[cell.replace("|", "\\|") for cell in row] for row in (header, ["---"] * len(header), *rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def field_table(kind):
    """Each field, with the string that follows it in the source. A field without one is not part of the manual."""
    rows = {}
    for base in own_classes(kind):
        for line, after in pairwise(ast.parse(inspect.getsource(base)).body[0].body):
            if isinstance(line, ast.AnnAssign) and isinstance(after, ast.Expr):
                typed = ast.unparse(line.annotation)
                rows[line.target.id] = "`str`" if typed.startswith("Literal") else f"`{typed}`", after.value.value
    shown = [(f"`{item.name}`", *rows[item.name]) for item in fields(kind) if item.name in rows]
    return [table(("Field", "Type", "Meaning"), shown)] if shown else []


def option_table():
    options = {name: option for group in Plan.groups().values() for name, option in group.declared().items()}
    rows = [(f"`{name}`", f"`{option.name}`", option.help) for name, option in options.items()]
    return table(("Option", "Flag", "Meaning"), rows)


def entry(name, thing):
    if name == "run":
        return ["### `run`", "`run(sources, data=None, *, ...)`", prose(thing), option_table()]
    parts = [f"### `{name}`", prose(thing)]
    if name not in (*RECORDS, *MADE_ELSEWHERE):
        parts.insert(1, f"`{name}{signature(thing)}`")
    if is_dataclass(thing):
        parts += field_table(thing)
    return parts + (["\n".join(found)] if inspect.isclass(thing) and (found := list(members(thing))) else [])


def page():
    parts = [
        "# API reference",
        "Written from the docstrings by `docs/api.py`. `calibrant COMMAND --help` lists the flags.",
    ]
    for module in map(importlib.import_module, MODULES):
        parts += [f"## {module.__name__}", prose(module)]
        for name in module.__all__:
            parts += [] if name in RECORDS else entry(name, getattr(module, name))
    parts += [
        "## What the functions return",
        "Import these from `calibrant` for annotations. You do not construct them.",
    ]
    for name in RECORDS:
        parts += entry(name, getattr(importlib.import_module("calibrant"), name))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), "utf-8")
