import inspect
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from worlds import assert_same, corpus, sentences

import calibrant as cb


@pytest.fixture
def runs(cli, rng):
    logits, targets, documents = corpus(rng, documents=60)
    for name, values in (("full", logits), ("rounded", logits.round(1)), ("sharp", logits * 1.5)):
        cb.from_logits(values, targets, documents=documents).save(f"{name}.parquet")
    np.savez("sharp.npz", logits=logits * 1.5, targets=targets, documents=documents)


def test_nothing_heavy_loads_at_import_or_for_help():
    code = """
import sys, calibrant, calibrant._cli
print([name for name in ("numpy", "torch", "numba", "matplotlib") if name in sys.modules], end="")
calibrant.evaluate(calibrant.score(calibrant.Table(["a", "b"], [3, 1]), ["a"]))
print([name for name in ("torch", "numba", "matplotlib", "pyarrow") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[][]"


def test_a_star_import_gives_the_public_names_and_no_submodule():
    names = {}
    exec("from calibrant import *", names)
    assert {"evaluate", "Scores", "plot"} <= set(names) and not any(map(inspect.ismodule, names.values()))
    assert {"gguf", "hf", "sklearn", "theory", "torch"} <= set(dir(cb)) and not hasattr(cb, "evalute")


def test_the_terminal_view(cli, runs):
    assert "Losses" not in cli("evaluate", "full.parquet", "hot=sharp.parquet").out
    out = cli("evaluate", "full.parquet", "hot=sharp.parquet", "--details").out
    assert (
        out.index("hot is worse than full")
        < out.index("Ranking")
        < out.index("Losses")
        < out.index("Audit of hot: miscalibrated")
    )
    assert max(map(len, out.splitlines())) <= 80


def test_ten_checkpoints_fit_on_one_screen(cli, rng):
    logits, targets, documents = corpus(rng)
    noise, steps = rng.normal(size=logits.shape), range(500, 5001, 500)
    for step in steps:
        cb.from_logits(logits + abs(step - 3000) / 2500 * noise, targets, documents=documents).save(
            f"step-{step}.parquet"
        )
    ran = cli("evaluate", *(f"step-{step}.parquet" for step in steps))
    lines = ran.out.splitlines()
    assert len(lines) + len(ran.err.splitlines()) <= 24 and max(map(len, lines)) <= 80
    assert lines[0].startswith("step-3000 is the best of the 10") and lines[12].startswith(" step-500 ")
    details = cli("evaluate", *(f"step-{step}.parquet" for step in steps), "--details").out.splitlines()
    (curve,) = (line.split()[1] for line in details if line.startswith(" curve"))
    assert (len(curve), curve[0], curve[5]) == (10, "█", "▁")


def test_the_repair_that_it_prints_runs_and_helps(cli, rng):
    logits, targets, documents = corpus(rng, length=200)
    np.savez("it's sharp.npz", scores=1.5 * logits, targets=targets, documents=documents)
    np.savez("true.npz", logits=logits, targets=targets, documents=documents)
    assert "calibrate" not in cli("evaluate", "true.npz").out.replace("calibrated", "")
    out = cli("evaluate", "it's sharp.npz", "--column", "scores", "--values", "logits").out
    assert "is overconfident. Recalibrating should lower its log loss by about" in " ".join(out.split())
    (command,) = (shlex.split(line)[2:] for line in out.splitlines() if "calibrant calibrate" in line)
    cli(*command)
    mended = cli("evaluate", "it's sharp.npz", *command[2:-2], "--map", command[-1], "--json").json
    assert mended["models"]["it's sharp"]["calibration"]["cost"]["high"] < 0.01


def test_help_groups_options_by_job(cli):
    sections = {part.partition(":")[0]: part for part in cli("evaluate", "--help").out.split("\n\n")}
    assert "--by" in sections["Slices and classes"] and "--workers" in sections["Long runs"]
    assert "--data [NAME=]FILE" in sections["Options"] and "llama.cpp" in sections["Running models"]
    assert "Repair, fit and sample:\n  calibrate" in cli("--help").out
    assert len(cli("example").out.splitlines()) == 40


def test_the_gate(cli, runs):
    cli("evaluate", "full.parquet", "rounded.parquet", "--fail-if-worse", 0.01, "--fail-if-miscalibrated")
    cli("evaluate", "sharp.parquet", "full.parquet", "--fail-if-worse", 0, "--fail-if-miscalibrated")
    cli("evaluate", "full.parquet", "sharp.parquet", "--fail-if-worse", 1)
    assert "sharp is worse" in cli("evaluate", "full.parquet", "sharp.parquet", "--fail-if-worse", 0.01, status=1).err
    assert "sharp is miscalibrated" in cli("evaluate", "sharp.parquet", "--fail-if-miscalibrated", status=1).err
    cb.Scores([-1, -2]).save("bare.parquet")
    assert "no audit" in cli("evaluate", "bare.parquet", "--fail-if-miscalibrated", status=2).err


def test_fit_calibrate_sample_score_and_evaluate(cli, rng):
    words = " ".join(sentences(rng, 4000)).split()
    for name, part in (("train", words[:3000]), ("valid", words[3000:15_000]), ("test", words[15_000:])):
        Path(f"{name}.txt").write_text("\n".join(part))
    assert cli("fit", "train.txt", "--order", 2, "--loss", "shifted-loglog", "-o", "bigram", "--json").json["converged"]
    claim = cli("calibrate", "bigram", "--data", "valid.txt", "--max-length", 10, "-o", "mended", "--json").json[
        "certificate"
    ]
    assert max(claim["alpha1"], claim["alpha2"]) < 0.2
    assert cli("sample", "mended", "-n", 7, "--seed", 1, "--json").json == cb.load("mended").sample(7, rng=1)
    direct = cli("evaluate", "bigram", "mended", "--data", "test.txt", "--json").json
    assert direct["comparisons"][0]["winner"] == "mended" and direct["models"]["mended"]["losses"]["log"]["certified"]
    for name in ("bigram", "mended"):
        cli("score", name, "--data", "test.txt", "-o", f"{name}.parquet")
    assert_same(cli("evaluate", "bigram.parquet", "mended.parquet", "--json").json, direct)
    assert "would be lost" in cli("fit", "train.txt", "-o", "train.txt", status=2).err


def test_a_map_is_fitted_to_and_applied_on_a_file_of_logits(cli, runs):
    assert "judge it on other data" in cli("calibrate", "sharp.npz", "-o", "cool").out
    found = cli("evaluate", "sharp.npz", "sharp.npz,map=cool", "--json").json
    assert found["comparisons"][0]["winner"] == "sharp+cool"


def test_plan_and_losses(cli):
    asked = ("plan", "--loss", "log", "--domain-size", "5e4", "--precision", 0.1)
    assert "34,431" in cli(*asked).out and "3,890,865" in cli(*asked, "--form", "paper").out
    table = cli("losses", "--domain-size", "50257^1024", "--json").json
    assert table["exact"]["log"]["gap"]["value"] == 0.125 and table["exact"]["linear"]["gap"]["vacuous"]
    assert max(map(len, cli("losses", "--domain-size", "1e100").out.splitlines())) <= 80


def test_a_pilot_plans_a_study_with_the_stated_power(cli, rng):
    def pair(size):
        return cb.Scores(-5 - rng.normal(0.05, 0.5, size)), cb.Scores(np.full(size, -5.0))

    for name, scores in zip("ab", pair(400), strict=True):
        scores.save(f"{name}.parquet")
    (need,) = cli("plan", "a.parquet", "b.parquet", "--loss", "log", "--difference", 0.05, "--json").json["comparisons"]
    wins = [
        cb.evaluate(dict(zip("ab", pair(need["documents"]), strict=True)), losses="log").comparisons[0].winner == "b"
        for _ in range(400)
    ]
    assert np.mean(wins) == pytest.approx(0.8, abs=0.08) and need["more_documents"] == need["documents"] - 400


def test_the_demo(cli):
    pytest.importorskip("wordfreq")
    out = cli("demo").out
    assert "q2 is miscalibrated" in " ".join(out.split()) and Path("calibrant-demo.png").read_bytes().startswith(
        b"\x89PNG"
    )


def test_the_demo_on_a_table(cli, data):
    found = cli("demo", "--words", data / "words-noisy.csv", "--english", data / "words-english.csv", "--json").json
    assert found["clean_mass"]["q2"] == pytest.approx(0.8, abs=1e-3)
    assert found["models"]["direct"]["losses"]["loglog"]["raw"]["mean"] == pytest.approx(2.1712, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate missing.csv", "cannot read missing.csv"),
        ("evaluate x --loss nope", "unknown loss"),
        ("evaluate hf:gpt2", "--data"),
        ("evaluate x --report x.pdf", ".html"),
        ("sample missing", "no file"),
        ("plan --domain-size 1 --precision 1", "--domain-size"),
        ("plan", "give either"),
    ],
)
def test_bad_input_gets_one_message(cli, arguments, message):
    run = cli(*arguments.split(), status=2)
    assert message in run.err and run.err.count("\n") == 1 and not run.out


def test_completion_and_no_color(cli, runs):
    program = [sys.executable, "-m", "calibrant"]
    asked = {"_CALIBRANT_COMPLETE": "complete_bash", "COMP_WORDS": "calibrant evaluate --tol", "COMP_CWORD": "2"}
    assert subprocess.check_output(program, env=os.environ | asked, text=True).strip() == "--tolerance"
    terminal = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    plain, coloured = (
        subprocess.check_output(
            [*program, "evaluate", "sharp.parquet", "--details"],
            env=terminal | {"FORCE_COLOR": "1", "TERM": "xterm"} | wish,
            text=True,
        )
        for wish in ({"NO_COLOR": "1"}, {})
    )
    assert "\x1b[31m" in coloured and "\x1b[3" not in plain
