"""Running a case, and comparing its figures and verdicts with those that a release gave. Wording is not compared."""

import contextlib
import dataclasses
import gzip
import io
import json
import math
import shlex
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import calibrant as cb
from calibrant._cli import main

RELEASE = Path(__file__).parents[1] / "fixtures/release-68b900e"

# Relative and absolute tolerances. The absolute one is for figures that are 0 but for rounding.
FLOAT64 = (1e-9, 1e-12)
# Float64 but for the spectrum of logits, which is summed in float32, or for a search that magnifies the last digit.
MIXED = (1e-5, 1e-7)
FLOAT32 = (1e-3, 1e-5)


# Keys that hold sentences, or a version.
NOT_COMPARED = (
    "warnings",
    "raised",
    "stderr",
    "stdout",
    "reason",
    "method",
    "note",
    "version",
    "repr",
    "markdown",
    "latex",
    "r.md",
    "r.tex",
    "documents_to_separate",  # which follows the width of an interval
)


def recorded(name):
    return json.loads(gzip.decompress((RELEASE / f"{name}.json.gz").read_bytes()))


def plain(value):
    """A result as strict JSON values, with floats to 12 digits."""
    if isinstance(value, cb.Evaluation):
        return plain(value.to_dict())
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if not field.name.startswith("_")]
        return {name: plain(getattr(value, name)) for name in names}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.12g}") if math.isfinite(value) else str(value)
    return value


def outcome(case, *arguments):
    """What a case returns, in the form in which it was recorded."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return {"result": plain(case(*arguments))}


def run(command):
    """The exit status and the output of a command line."""
    out, err = io.StringIO(), io.StringIO()
    status = None
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main(shlex.split(command))
        except SystemExit as exit_:
            status = exit_.code
    found = {"status": status, "stderr": err.getvalue().splitlines()}
    return found | {"json": json.loads(out.getvalue())} if "--json" in command and status < 2 else found


def without_checksums(value):
    """A checksum of weights that were computed here follows their last digit, so only its length can be pinned."""
    if not isinstance(value, dict):
        return value
    return {key: len(item) if key == "weights" and item else without_checksums(item) for key, item in value.items()}


def has_same_variance(found, released, tolerance):
    """Skew now lengthens an interval, mostly on one side, and a bound may cut it. One end must have hardly moved."""
    if not all(isinstance(end, float) for end in (*found.values(), *released.values())):
        return found == released
    width = released["high"] - released["low"]
    slack = tolerance[1] + tolerance[0] * abs(released["mean"]) + 0.03 * width
    return min(abs(found[end] - released[end]) for end in ("low", "high")) <= slack


def differences(found, released, tolerance, path=""):
    """Each place where `found` departs from `released`. It may have more keys."""
    if type(found) is not type(released):
        yield f"{path}: {found!r:.300} was {released!r:.300}"
    elif isinstance(released, dict) and released.keys() == {"mean", "low", "high"} and "/calibration/" not in path:
        yield from differences(found["mean"], released["mean"], tolerance, f"{path}/mean")
        if not has_same_variance(found, released, tolerance):
            yield f"{path}: {found} was {released}"
    elif isinstance(released, dict):
        for key, item in released.items():
            # The documents behind a bucket may tie, and are then ordered by their last digit.
            if key in NOT_COMPARED or (key == "documents" and isinstance(item, list)):
                continue
            if key not in found:
                yield f"{path}/{key} is gone"
            else:
                yield from differences(found[key], item, tolerance, f"{path}/{key}")
    elif isinstance(released, list):
        if len(found) != len(released):
            yield f"{path}: {len(found)} items were {len(released)}: {found!r:.300} was {released!r:.300}"
        else:
            for index, (own, item) in enumerate(zip(found, released, strict=True)):
                yield from differences(own, item, tolerance, f"{path}/{index}")
    elif isinstance(released, float):
        if not math.isclose(found, released, rel_tol=tolerance[0], abs_tol=tolerance[1]):
            yield f"{path}: {found!r} was {released!r}"
    elif found != released:
        yield f"{path}: {found!r} was {released!r}"


def assert_as_released(found, released, tolerance):
    changed = list(differences(found, released, tolerance))
    assert not changed, f"{len(changed)} change(s) since the release:\n" + "\n".join(changed[:20])
