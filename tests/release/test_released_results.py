"""The same inputs give the figures, verdicts, exit statuses, warnings and tables that release 68b900e gave."""

import json
import re

import pytest
from cases import CASES
from pins import FLOAT64, differences, outcome, recorded

RELEASED = recorded("results")
# Results of the release that were wrong: here a calibrated loss from 3 observations.
CORRECTED = {"cli_sample_formats": r".*multiple_choice.jsonl --renormalise --json/.*: (None was|'.*No calibrated loss)"}


def tables_in(lines):
    """The released tables of a view of a result, which has other words and tables around them now."""
    if rows := [line for line in lines if line.startswith("|")]:
        rows = [re.sub(r"(\| (none|.*?, if recalibrated)): [^|]* \|", r"\1 |", row) for row in rows]
        rows = rows[next(at for at, row in enumerate(rows) if row.startswith("| loss | model")) :]
        added = ("| document | text |", "| --- | --- | --: |")
        return [
            row for row in rows if not row.startswith(added) and not re.search(r"\| ([-+][\d.e-]+|n/a( \| )?) \|$", row)
        ]
    first = next((at for at, line in enumerate(lines) if line in ("Losses", "In the tables", r"\caption{Losses}")), 0)
    return [line for line in lines if line.startswith("%") and first] + lines[first:]


def as_promised(value, key=None):
    if isinstance(value, dict):
        return {key: as_promised(item, key) for key, item in value.items()}
    if key == "stderr":
        return [line for line in value if not line.startswith(("passed: ", "failed: "))]
    return (
        tables_in(value)
        if key in ("repr", "markdown", "latex", "stdout", "r.md", "r.tex") and isinstance(value, list)
        else value
    )


@pytest.mark.parametrize("name", sorted(RELEASED.keys() | CASES.keys()))
def test_the_result_is_as_released(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case, tolerance = CASES[name]
    changed = list(differences(as_promised(outcome(case)), as_promised(RELEASED[name]), tolerance))
    corrected = CORRECTED.get(name, "(?!)")
    assert [change for change in changed if not re.match(corrected, change)] == []
    assert bool(changed) == (name in CORRECTED)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("cli_sample_formats", "are of its own output, not of held-out data"),
        ("cli_sample_formats", "censored values hide the largest losses"),
        ("too_few_documents", "a winner needs data worth at least 6"),
        ("both_losses_infinite", "both losses are infinite"),
        ("different_tokenizers", "cut the text into different tokens"),
        ("no_spectrum", "has no spectrum, and raw"),
        ("improper_loss", "not proper even among calibrated models"),
        ("bucket_that_samples_miss", "a bucket that a model's samples miss"),
        ("unstable_loglog", "loglog is unstable where"),
        ("lead_that_depends_on_the_buckets", "leads, but not under every way of recalibrating"),
        ("better_only_after_recalibration", "is worse as it stands"),
    ],
)
def test_each_reason_for_withholding_a_verdict_is_pinned(name, reason):
    assert reason in json.dumps(RELEASED[name])


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({"new": 1}, 0),
        ({"settings": {"version": "2"}}, 0),
        ({"means": [0.5 + 1e-11]}, 0),
        ({"means": [0.5 + 1e-8]}, 1),
        ({"means": [0.5, 0.5]}, 1),
        ({"means": [None]}, 1),
        ({"settings": {}}, 1),
        ({"winner": "b"}, 1),
    ],
)
def test_the_comparison_allows_only_additions_and_rounding(changes, count):
    released = {"means": [0.5], "winner": "a", "settings": {"version": "1"}}
    assert len(list(differences(released | changes, released, FLOAT64))) == count
