"""No output loses a user's file, opens up a private one, or holds data that was not asked for."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from worlds import write_rows

import calibrant as cb
from calibrant._core.fields import is_plain_category

ENDINGS = ("html", "md", "tex", "csv", "json")
COMMANDS = {
    "score m.csv --data d.txt -o": "out.parquet",
    "fit d.txt -o": "out",
    "calibrate p.npz -o": "out",
    **{f"evaluate m.csv --data d.txt --report={ending}": f"out.{ending}" for ending in ENDINGS},
}


@pytest.fixture(autouse=True)
def inputs(cli, rng):
    Path("m.csv").write_text("word,count\nfox,3\nowl,1\n")
    Path("d.txt").write_text("fox\nowl\nfox\n" * 10)
    np.savez("p.npz", logits=rng.normal(size=(60, 3)), targets=rng.integers(3, size=60))


def arguments(command):
    return *command.partition("=")[0].split(), COMMANDS[command]


@pytest.mark.parametrize("command", COMMANDS)
def test_only_its_own_file_is_replaced_without_force_and_the_mode_stays(cli, command):
    output = Path(COMMANDS[command])
    output.write_text("## My notes\n")
    output.chmod(0o640)
    assert "--force" in cli(*arguments(command), status=2).err and output.read_text() == "## My notes\n"
    cli(*arguments(command), "--force")
    cli(*arguments(command))
    assert output.read_bytes() != b"## My notes\n" and stat.S_IMODE(output.stat().st_mode) == 0o640
    output.chmod(0o440)
    assert "read-only" in cli(*arguments(command), "--force", status=2).err


def test_python_keeps_a_users_own_archive_table_and_report():
    pd.DataFrame({"logprob": [-1.0]}).to_parquet("own.parquet")
    scores, model = cb.Scores([-1.0, -2.0]), cb.Table(["a"], [1])
    for save, name in ((scores.save, "own.parquet"), (model.save, "p.npz"), (cb.evaluate(scores).report, "m.csv")):
        before = Path(name).read_bytes()
        with pytest.raises(cb.CalibrantError, match="force=True"):
            save(name)
        assert Path(name).read_bytes() == before
        save(name, force=True)
        assert Path(name).read_bytes() != before
    Path("empty").touch()  # as `tempfile` leaves one
    model.save("empty")
    assert cb.load("empty").log_prob(["a"]) == 0


def test_not_even_force_replaces_an_input(cli):
    assert "also an input" in cli("fit", "d.txt", "-o", "d.txt", "--force", status=2).err
    with open("d.txt") as stream:
        command = [sys.executable, "-m", "calibrant", "fit", "-", "-o", "d.txt", "--force"]
        assert "also an input" in subprocess.run(command, stdin=stream, capture_output=True, text=True).stderr


def test_a_new_file_has_the_usual_mode():
    before = os.umask(0o022)
    try:
        cb.Scores([-1.0]).save("new.parquet")
    finally:
        os.umask(before)
    assert stat.S_IMODE(Path("new.parquet").stat().st_mode) == 0o644


def test_scores_keep_plain_categories_and_what_was_asked_for(cli):
    rows = [
        {"text": "fox", "lang": "en" if at % 2 else "fr", "contact": f"{at % 3}@example.org", "row": at}
        for at in range(30)
    ]
    write_rows("d.jsonl", [row | {"apiKey": "made-up"} for row in rows])
    said = cli("score", "m.csv", "--data", "d.jsonl", "-o", "s.parquet").err
    assert set(cb.load("s.parquet").columns.fields) == {"lang", "file"} and "keep the field(s) 'lang', 'file'" in said
    cli("score", "m.csv", "--data", "d.jsonl", "-o", "s.parquet", "--by", "contact")
    assert set(cb.load("s.parquet").columns.fields) == {"lang", "file", "contact"}


@pytest.mark.parametrize(
    ("name", "values", "is_plain"),
    [
        ("meta.source", ["Common Crawl", "C++/CLI", ""], True),
        ("year", ["2023", "2024"], True),
        ("keyboard", ["qwerty"], True),
        ("user_id", ["7", "8"], False),
        ("host", ["192.0.2.7"], False),
        ("note", ["x" * 41], False),
        ("tel", ["5550100123"], False),
    ],
)
def test_what_counts_as_a_plain_category(name, values, is_plain):
    assert is_plain_category(name, values, rows=100) == is_plain


@pytest.mark.parametrize("ending", ["html", "md", "tex", "json"])
def test_a_report_that_is_made_to_be_posted_quotes_no_data_unless_asked(cli, rng, ending):
    words = [f"Quillfeather's {'long ' * (at % 9)}secret" for at in range(60)]
    for name in "abc":
        logprob = np.append(-np.inf if name == "c" else -1, -rng.uniform(1, 2, 59))
        cb.Scores(np.roll(logprob, 8), text=words, documents=np.arange(60) // 2).save(f"{name}.parquet")

    def quotes(*flags):
        cli("evaluate", "a.parquet", "b.parquet", "c.parquet", "--report", f"r.{ending}", *flags)
        return "Quillf" in Path(f"r.{ending}").read_text()

    assert (quotes(), quotes("--excerpts"), quotes("--no-excerpts")) == (ending in ("html", "json"), True, False)
    result = cb.run(["a.parquet", "b.parquet", "c.parquet"])
    assert "Quillf" not in result.to_markdown() + result.to_latex() and "Quillf" in result.to_markdown(excerpts=True)
