"""A new back end, reader, metric, reference or option is one file or field, and at most one line elsewhere.

Each toy is added to a copy of the source, as a contributor would add it, and is then used from the command line in a
process that cannot import torch.
"""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax, rel_entr, softmax
from worlds import Lookup, assert_same, sentences

import calibrant as cb
from calibrant._base.options import ModelOptions
from calibrant._text.model import TokenModel

TOYS = Path(__file__).parent / "toys"
# The one line that each new file needs, and the module at whose end it goes.
LINES = {
    "_backends/registry.py": 'BACKENDS["toy"] = "toy_backend"',
    "_files/scores/formats.py": 'READERS.insert(0, ReaderEntry("toy_reader", ("bits",)))',
    "_analysis/metrics.py": 'METRICS.append(__import__("toy_metric").LIKELY)',
    "_jobs/scoring/references.py": 'REFERENCE_READERS.append("toy_reference")',
}
PROGRAM = """
import sys

class Blocked:
    def find_spec(self, name, *_):
        if name.partition(".")[0] in ("torch", "transformers"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Blocked())

from calibrant._cli import main

main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def extended_source(tmp_path_factory):
    """A folder with a copy of the package, to which the toys have been added."""
    package = tmp_path_factory.mktemp("source") / "calibrant"
    shutil.copytree(Path(cb.__file__).parent, package)
    for module, line in LINES.items():
        (package / module).write_text((package / module).read_text("utf-8") + line + "\n", "utf-8")
    options, last_field = package / "_base/options.py", "    samples: Annotated["
    field = (TOYS / "toy_option.txt").read_text()
    options.write_text(options.read_text("utf-8").replace(last_field, field + last_field), "utf-8")
    return package.parent


@pytest.fixture
def extended(extended_source, tmp_path, monkeypatch):
    """The command line of that copy. It returns the JSON if that was asked for, and otherwise all that was printed."""
    monkeypatch.chdir(tmp_path)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(extended_source), str(TOYS)]), "COLUMNS": "200"}

    def run(command, status=0):
        done = subprocess.run(
            [sys.executable, "-c", PROGRAM, *command.split()], env=environment, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout) if "--json" in command else done.stdout + done.stderr

    return run


@pytest.fixture
def bigrams(extended, rng):
    """Writes texts and two toy models of them. Returns the texts, their pairs of bytes, and the pairs' counts."""
    texts = sentences(rng, 200)
    Path("text.txt").write_text("\n".join(texts))
    pairs = np.array([pair for text in texts for pair in zip([128, *text.encode()], text.encode(), strict=False)])
    counts = np.full((129, 129), 0.01)
    np.add.at(counts, tuple(pairs.T), 1)
    np.save("fair.npy", np.log(counts))
    np.save("sharp.npy", 2 * np.log(counts))
    return texts, pairs, counts


def test_a_new_back_end_is_scored_audited_resumed_and_calibrated(extended, bigrams):
    _, pairs, counts = bigrams
    found = extended("evaluate toy:fair.npy toy:sharp.npy --data text.txt --checkpoint kept --json")
    fair, sharp = found["models"].values()
    assert fair["losses"]["log"]["raw"]["mean"] == pytest.approx(-log_softmax(np.log(counts), 1)[tuple(pairs.T)].mean())
    assert (fair["observations"], fair["documents"], fair["settings"]["window"]) == (len(pairs), 200, 16)
    assert (sharp["calibration"]["verdict"], found["comparisons"][0]["winner"]) == ("miscalibrated", "fair.npy")
    assert_same(
        extended("evaluate toy:fair.npy toy:fair.npy,temperature=0.5 --data text.txt --json")["models"][
            "fair.npy,temperature=0.5"
        ],
        sharp,
    )

    extended("calibrate toy:sharp.npy --data text.txt --method temperature -o mended")
    mended = extended("evaluate mended --data text.txt --json")["models"]["mended"]
    assert mended["perplexity"]["mean"] == pytest.approx(fair["perplexity"]["mean"], rel=0.01)

    openings = extended("evaluate toy:fair.npy --data text.txt --first-tokens 2 --json")["models"]["fair.npy"]
    own = openings["calibration"]["expected_surprisal"]["mean"]
    assert openings["observations"] == 200 and own == pytest.approx(openings["losses"]["log"]["raw"]["mean"], abs=1)
    assert "torch cannot be imported" in extended("evaluate hf:gpt2 --data text.txt", status=2)


def test_a_new_reader_is_recognised_and_can_be_named(extended):
    Path("run.txt").write_text("#bits\n1 2\n3\n")
    found = extended("evaluate run.txt --json")
    assert (found["models"]["run"]["perplexity"]["mean"], found["models"]["run"]["documents"]) == (pytest.approx(4), 2)
    assert found["models"]["run"]["source"]["unit"] == "bits"
    Path("run.txt").write_text("another title\n1 2\n3\n")
    assert extended("evaluate run.txt --format bits --json") == found


def test_a_new_metric_is_compared_sliced_gated_and_shown(extended, rng):
    """The bold model gives more outcomes an even chance, in one topic only, and has the worse log loss."""
    documents, topic = np.arange(2400) // 8, np.where(np.arange(2400) // 8 % 2, "odd", "even")
    base = rng.uniform(0.3, 0.7, 2400)
    bold = np.where(topic == "even", base, np.where(base > 0.4, np.maximum(base, 0.51), 0.01))
    for name, q in (("base", base), ("bold", bold)):
        cb.Scores(np.log(q), documents=documents, slices={"topic": topic}).save(f"{name}.parquet")

    reports = "--report r.md --report r.html --report r.tex --report r.csv"
    found = extended(f"evaluate base.parquet bold.parquet --rank-by likely --by topic {reports} --json")
    share = found["models"]["bold"]["metrics"]["likely"]
    assert share["low"] < share["mean"] == pytest.approx(np.mean(bold >= 0.5)) and share["mean"] < share["high"] < 1
    winners = {pair["loss"]: pair["winner"] for pair in found["comparisons"]}
    assert (winners["log"], winners["likely"]) == ("base", "bold")
    assert [(rank["name"], rank["loss"]) for rank in found["ranking"]] == [("bold", "likely"), ("base", "likely")]
    assert found["ranking"][1]["behind_best"]["mean"] == pytest.approx(np.mean(bold >= 0.5) - np.mean(base >= 0.5))
    by_topic = [(item["value"], item["comparisons"][-1]["winner"]) for item in found["slices"]]
    assert by_topic == [("even", None), ("odd", "bold")]

    for gate in ("--require-no-worse 0.01", "--fail-if-worse 0.01"):
        extended(f"evaluate base.parquet bold.parquet --rank-by likely {gate}")
        shown = extended(f"evaluate bold.parquet base.parquet --rank-by likely --by topic {gate}", status=1)
    assert "base is worse than bold in share of likely outcomes, but better in log loss" in shown
    assert "It loses most on odd" in shown and f"{share['mean']:.1%}" in shown
    for ending in ("md", "html", "tex"):
        assert "share of likely outcomes" in Path(f"r.{ending}").read_text("utf-8")
    rows = [row for row in csv.DictReader(Path("r.csv").read_text().splitlines()) if row["loss"] == "likely"]
    assert float(rows[1]["mean"]) == share["mean"]


def test_a_new_reference_gives_the_exact_kl_and_is_matched_with_the_data(extended, bigrams):
    texts, pairs, counts = bigrams
    tokenizer = TokenModel(Lookup(np.zeros((129, 129))), ModelOptions(window=16, start_token=128))
    contexts = tokenizer.tokenize(texts, np.arange(len(texts))).contexts()
    np.savez("fair.reference.npz", logits=np.log(counts)[pairs[:, 0]], contexts=contexts)

    found = extended("evaluate toy:sharp.npy --data text.txt --reference fair.reference.npz --json")
    kl = rel_entr(softmax(np.log(counts), 1), softmax(2 * np.log(counts), 1)).sum(axis=1)[pairs[:, 0]].mean()
    assert found["models"]["sharp.npy"]["reference"]["kl"]["mean"] == pytest.approx(kl, rel=1e-5)
    Path("text.txt").write_text("\n".join(reversed(texts)))
    refusal = extended("evaluate toy:sharp.npy --data text.txt --reference fair.reference.npz", status=2)
    assert "different tokens" in refusal


def test_a_new_option_is_a_flag_with_limits_that_is_recorded_saved_and_checked(extended, bigrams):
    _, pairs, counts = bigrams
    found = extended("evaluate a=toy:fair.npy b=toy:fair.npy,end_bias=9 --data text.txt --checkpoint kept --json")
    expected = -log_softmax(np.log(counts) + 9 * np.eye(129)[128], 1)[tuple(pairs.T)].mean()
    assert found["models"]["b"]["losses"]["log"]["raw"]["mean"] == pytest.approx(expected)
    assert [model["settings"].get("end_bias") for model in found["models"].values()] == [None, 9]
    assert "end_bias" in extended("evaluate toy:fair.npy --end-bias 2 --data text.txt --checkpoint kept", status=2)

    extended("calibrate toy:fair.npy --end-bias 9 --data text.txt --method temperature -o mapped")
    assert extended("evaluate mapped --data text.txt --json")["models"]["mapped"]["settings"]["end_bias"] == 9
    assert "at most 20" in extended("evaluate toy:fair.npy --end-bias 21 --data text.txt", status=2)
    Path("table.csv").write_text("word,count\na,1\n")
    assert "--end-bias applies to none" in extended("evaluate table.csv --end-bias 1 --data text.txt", status=2)
