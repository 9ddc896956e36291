"""What the linters cannot see of the rules in docs/architecture.md."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src/calibrant"
MODULES = {path: ast.parse(path.read_text("utf-8")) for path in SOURCE.rglob("*.py")}


def private(name):
    return name.startswith("_") and not name.endswith("__")


def foreign_names(tree):
    """Underscore names that a module imports, or probes for by a string. Ruff's SLF001 covers plain attributes."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (item.name for item in node.names if private(item.name))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("hasattr", "getattr", "setattr"):
            yield from (item.value for item in node.args[1:2] if isinstance(item, ast.Constant) and private(item.value))


def test_no_module_uses_the_underscore_names_of_another():
    assert list(foreign_names(ast.parse("from a import _b\nhasattr(c, '_d')"))) == ["_b", "_d"]
    assert [(path.name, name) for path, tree in MODULES.items() for name in foreign_names(tree)] == []


def test_each_class_name_is_used_once():
    names = Counter(node.name for tree in MODULES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert {name for name, count in names.items() if count > 1} == {"LanguageModel"}


def test_no_folder_has_over_16_modules():
    sizes = Counter(path.parent.name for path in MODULES)
    assert max(sizes.values()) <= 16, sizes


def test_every_waiver_of_that_rule_has_a_reason():
    waivers = [line for path in MODULES for line in path.read_text("utf-8").splitlines() if "SLF001" in line]
    assert waivers and all(re.search(r"SLF001 \(.+\)", line) for line in waivers)


def test_the_code_points_to_sections_of_the_methods_that_exist():
    titles = re.findall(r"^#+ (.*)", (SOURCE.parents[1] / "docs/methods.md").read_text("utf-8"), re.MULTILINE)
    named = {name for path in MODULES for name in re.findall(r"methods\.md#([\w-]+)", path.read_text("utf-8"))}
    assert named and named <= {title.lower().replace(" ", "-") for title in titles}


USERS_PROGRAM = """
from pathlib import Path
from typing import assert_type

import numpy as np

import calibrant as cb
from calibrant.hf import FirstTokens, LanguageModel

table = cb.Table(["a"], [1])
assert_type(cb.calibrate(table, ["a"], buckets=2).certificate, cb.Certificate)
assert_type(cb.calibrate(LanguageModel("name"), ["a"]), LanguageModel)
assert_type(LanguageModel("name").first_tokens(2), FirstTokens)
assert_type(cb.score(LanguageModel("name"), ["a"]), cb.Scores)
assert_type(cb.score(cb.NGram.fit(["a"]), np.array(["a"]), documents=range(1)), cb.Scores)
assert_type(cb.fit(cb.Table, ["a"]), tuple[cb.Table, cb.FitReport])
if isinstance(loaded := cb.load("file"), cb.CalibratedModel):
    assert_type(loaded.repair, cb.Repair)
result = cb.run(["a.csv", Path("b.csv")], data="text.txt", losses=["log"], workers=2, until_settled=True)
assert_type(result.models["a"].losses["log"].raw, cb.Estimate)
assert_type(result.comparisons[0], cb.Comparison)
assert_type(result.gate, cb.Gate | None)

# Under --strict, an ignore that is not needed is itself an error.
cb.run("a.csv", wrokers=2)  # type: ignore[call-arg]
cb.run("a.csv", values="nats")  # type: ignore[arg-type]
cb.evalute  # type: ignore[attr-defined]
"""


@pytest.mark.slow
def test_a_type_checker_follows_a_users_program(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(USERS_PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "--config-file="]
    done = subprocess.run([*command, "program.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
