"""Every name, parameter and flag that the manual of release 5a84ff0 shows is still there.

Each line of the fixtures is a name with its parameters, or a command with its flags.
"""

import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest
import typer

from calibrant._cli import app

RELEASE = Path(__file__).parents[1] / "fixtures/release-5a84ff0"
NAMES, COMMANDS = (
    [line.split() for line in (RELEASE / file).read_text().splitlines()] for file in ("python.txt", "commands.txt")
)
NEEDS = {"calibrant.torch": "torchmetrics", "calibrant.hf": "transformers", "calibrant.sklearn": "sklearn"}


@pytest.mark.parametrize("module_name", dict.fromkeys(path.partition(":")[0] for path, *_ in NAMES))
def test_names_and_parameters(module_name):
    pytest.importorskip(NEEDS.get(module_name, "numpy"))
    module = importlib.import_module(module_name)
    for path, *parameters in (line for line in NAMES if line[0].startswith(f"{module_name}:")):
        name, _, member = path.partition(":")[2].partition(".")
        found = getattr(module, name)
        if member and dataclasses.is_dataclass(found) and member in found.__dataclass_fields__:
            continue
        found = getattr(found, member) if member else found
        assert not parameters or set(parameters) <= set(inspect.signature(found).parameters), path


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line[0])
def test_commands_and_flags(line):
    command, *flags = line
    parameters = typer.main.get_command(app).commands[command].params
    assert set(flags) <= {flag for parameter in parameters for flag in parameter.opts}
