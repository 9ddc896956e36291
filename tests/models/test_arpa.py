import bz2
import gzip
import itertools
import lzma
import math
import re
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import stats
from worlds import FIXTURES, assert_same, only, sentences

import calibrant as cb

SMALL = """\\data\\
ngram 1=5
ngram 2=3

\\1-grams:
-1\t<unk>
-99\t<s>\t-0.30103
-0.522879\t</s>
-0.39794\ta\t0.176091
-0.69897\tné

\\2-grams:
-0.154902\t<s> a
-1\ta a
-0.346787\ta </s>

\\end\\
"""


def by_definition(grams, history, word):
    """A base-10 log-probability, by the recursion that defines the format."""
    if (*history, word) in grams:
        return grams[*history, word][0]
    return grams.get(history, (0, 0))[1] + by_definition(grams, history[1:], word)


def katz(texts, order, least=1):
    """Discounted counts with the back-off weights that normalise them. N-grams seen under `least` times are pruned."""
    rows = [["<s>", *text.split(), "</s>"] for text in texts]
    unigrams = Counter(word for row in rows for word in row[1:]) + Counter({"<unk>": 3})
    grams = {(word,): [math.log10(count / unigrams.total()), 0] for word, count in unigrams.items()} | {
        ("<s>",): [-99, 0]
    }
    for k in range(2, order + 1):
        after = {}
        for row in rows:
            for at in range(len(row) - k + 1):
                after.setdefault(tuple(row[at : at + k - 1]), Counter())[row[at + k - 1]] += 1
        for history, counts in after.items():
            kept = {word: (count - 0.8) / counts.total() for word, count in counts.items() if count >= least}
            if history in grams and kept:
                lower = sum(10 ** by_definition(grams, history[1:], word) for word in kept)
                grams[history][1] = math.log10((1 - sum(kept.values())) / (1 - lower))
                grams |= {(*history, word): [math.log10(share), 0] for word, share in kept.items()}
    return grams


def written(grams, path):
    order = max(map(len, grams))
    levels = [[gram for gram in grams if len(gram) == k] for k in range(1, order + 1)]
    lines = ["\\data\\", *(f"ngram {k}={len(level)}" for k, level in enumerate(levels, 1))]
    for k, level in enumerate(levels, 1):
        lines += ["", f"\\{k}-grams:"]
        lines += [
            f"{grams[gram][0]:.7f}\t{' '.join(gram)}" + (f"\t{grams[gram][1]:.7f}" if grams[gram][1] else "")
            for gram in level
        ]
    Path(path).write_text("\n".join([*lines, "", "\\end\\", ""]), "utf-8")
    return path


@given(st.integers(0, 2**32), st.integers(1, 5), st.integers(1, 2))
def test_scores_follow_the_definition(tmp_path_factory, seed, order, least):
    rng = np.random.default_rng(seed)
    texts = [" ".join(rng.choice(list("abcd"), rng.integers(0, 9))) for _ in range(40)]
    grams, held_out = katz(texts[:30], order, least), [*texts[25:], "a z b", "z"]
    wanted = []
    for text in held_out:
        row = ("<s>", *(word if (word,) in grams else "<unk>" for word in text.split()), "</s>")
        wanted.append(math.log(10) * sum(by_definition(grams, row[:at], row[at]) for at in range(1, len(row))))
    model = cb.load(written(grams, tmp_path_factory.getbasetemp() / "m.arpa"))
    assert model.log_prob(held_out) == pytest.approx(wanted, abs=1e-5)


def query(peers, model, texts):
    """Each sentence's natural-log probability, from its words' own fields, and the perplexity."""
    text = "".join(line + "\n" for line in texts)
    out = subprocess.run([peers / "query", model], input=text, capture_output=True, encoding="utf-8", check=True).stdout
    lines = out.split("\n")[: len(texts)]
    totals = [sum(float(field.rpartition(" ")[2]) for field in line.split("\t")[:-1]) * math.log(10) for line in lines]
    return totals, float(re.search(r"including OOVs:\t(\S+)", out)[1])


@pytest.mark.parametrize("kind", ["3", "5", "test", "test_nounk"])
def test_scores_are_those_of_kenlms_query(cli, peers, rng, kind):
    texts = sentences(rng, 2200)
    if kind.isdecimal():
        model = written(katz(texts[:2000], int(kind), least=2), "m.arpa")
        held_out = [*texts[2000:], f"{texts[0]} zebra\u00a0crossing  {texts[1]}", "<unk> <s> </s> <unk>"]
    else:  # KenLM's own, which have gaps and are not normalised
        model = peers / f"sources/kenlm-0.3.0/lm/{kind}.arpa"
        grams = re.findall(r"^\S+\t([^\t\n]+)", model.read_text(), re.MULTILINE)
        joined = (" ".join(rng.choice([*grams, "zebra"], 3)) for _ in range(300))
        held_out = [re.sub(r"^(<s> ?)+|( ?</s>)+$", "", text) or "zebra" for text in joined]
    totals, perplexity = query(peers, model, held_out)
    assert cb.load(model).log_prob(held_out) == pytest.approx(totals, rel=1e-6, abs=1e-5)
    Path("d.txt").write_text("\n".join(held_out), "utf-8")
    said = " ".join(cli("evaluate", model, "--data", "d.txt", "--json").json["warnings"])
    assert float(re.search(r"the perplexity is (\S+)\.", said)[1]) == pytest.approx(perplexity, rel=1e-5)
    assert "scored as <unk>" in said and ("add up to between" in said) != kind.isdecimal()


@pytest.mark.parametrize("order", [1, 2, 4])
def test_samples_follow_the_scores_also_where_a_listed_word_is_rarer_than_backing_off(order, rng, tmp_path):
    texts = [" ".join(rng.choice(list("ab"), rng.integers(0, 5), p=[0.9, 0.1])) for _ in range(30)]
    model = cb.load(written(katz(texts, order), tmp_path / "m.arpa"))
    assert order == 1 or model.grams.mixture.acceptance[5:].min() < 0.9
    short = [" ".join(row) for k in range(4) for row in itertools.product(["a", "b", "<unk>"], repeat=k)]
    drawn, shares = Counter(model.sample(200_000, rng=1)), np.exp(model.log_prob(short))
    counts = [drawn[text] for text in short]
    assert (
        stats.chisquare([*counts, 200_000 - sum(counts)], 200_000 * np.append(shares, 1 - shares.sum())).pvalue > 1e-3
    )
    assert model.sample(5, rng=2) == model.sample(5, rng=2) and model.sample(0) == []


def test_the_audit_passes_its_own_samples_and_flags_another_models(rng, tmp_path):
    texts = sentences(rng, 600, words=5)
    model, other = (cb.load(written(katz(texts, order), tmp_path / "m.arpa")) for order in (3, 1))
    own, foreign = (only(cb.evaluate(cb.score(model, source.sample(5000, rng=1)))) for source in (model, other))
    assert own.calibration.verdict != "miscalibrated" and foreign.calibration.verdict == "miscalibrated"
    assert own.calibration.expected_surprisal.mean == pytest.approx(own.losses["log"].raw.mean, rel=0.03)


def test_it_is_compared_calibrated_saved_and_sampled(cli, rng):
    texts = sentences(rng, 4000, words=4)
    written(katz(texts[:2000], 2), "two.arpa"), written(katz(texts[:200], 2), "few.arpa")
    Path("d.txt").write_text("\n".join(texts[2000:]))
    pair = cli("evaluate", "two.arpa", "few.arpa", "--data", "d.txt", "--json").json["comparisons"][0]
    assert pair["winner"] is None and "few loses some of the text" in pair["reason"]
    cli("calibrate", "two.arpa", "--data", "d.txt", "--samples", 20_000, "-o", "mended")
    Path("two.arpa").rename("gone.arpa")
    assert (
        "For each word"
        in cli("evaluate", "gone.arpa", "mended", "--data", "d.txt", "--checkpoint", "kept", "--details").err
    )
    cli("score", "gone.arpa", "--data", "d.txt", "-o", "s.parquet")
    assert "perplexity per word" in cli("evaluate", "s.parquet").out
    assert cli("sample", "gone.arpa", "-n", 3, "--seed", 1, "--json").json == cb.load("gone.arpa").sample(3, rng=1)
    assert "give the held-out sentences" in cli("evaluate", "gone.arpa", status=2).err
    refused = cli("evaluate", "gone.arpa", "--data", "d.txt", "--protocol", "joined", status=2)
    assert "--protocol applies to none" in refused.err
    Path("odd.arpa").write_text(SMALL.replace("-1\t<unk>", "-0.1\t<unk>"), "utf-8")
    assert "needs a distribution" in cli("calibrate", "odd.arpa", "--data", "d.txt", "-o", "odd", status=2).err


def test_a_glob_is_several_models_and_slips_are_pointed_out(cli):
    for name in ("m10.arpa", "m9.arpa"):
        Path(name).write_text(SMALL, "utf-8")
    Path("d.jsonl").write_text('{"text": "a\\na"}')
    found = cli("evaluate", "*.arpa", "--data", "d.jsonl", "--samples", 128, "--json")
    assert list(found.json["models"]) == ["m9", "m10"]
    model = found.json["models"]["m9"]
    assert model["losses"]["log"]["raw"]["mean"] == pytest.approx(-2 * cb.load("m9.arpa").log_prob(["a"])[0])
    assert model["calibration"] is None and "no audit" in found.err
    assert "several lines" in cli("calibrate", "m9.arpa", "--data", "d.jsonl", "-o", "c", status=2).err
    refused = cli("evaluate", "*.arpa", "--data", "d.jsonl", "--temperature", 2, status=2)
    assert "--temperature applies to none" in refused.err


def test_the_saved_form_opens():
    assert np.exp(cb.load(FIXTURES / "saved/1-arpa").log_prob(["a", "né"])) == pytest.approx(
        [0.7 * 0.45, 0.1 * 0.3], rel=1e-5
    )


def test_files_as_they_are_written_and_packed(cli):
    Path("d.txt").write_text("a a\nné\nb a\n", "utf-8")
    raw = SMALL.encode()
    forms = {"m.arpa": raw, "m.arpa.gz": gzip.compress(raw), "m.lm.bz2": bz2.compress(raw), "m.xz": lzma.compress(raw)}
    forms |= {
        "dos": b"\xef\xbb\xbf" + raw.replace(b"\n", b"\r\n"),
        "spaces": raw.replace(b"\t", b"  ").replace(b"=", b"=   "),
    }
    forms |= {"titled": b"Made by a toolkit\n\n" + raw.replace(b"<unk>", b"<UNK>")}
    found = []
    for name, content in forms.items():
        Path(name).write_bytes(content)
        found.append(cli("evaluate", f"m={name}", "--data", "d.txt", "--samples", 128, "--json").json)
        assert found[-1]["models"]["m"].pop("size") == {"bytes": len(content), "bits_per_weight": None}
        assert_same(found[-1], found[0])
        assert cb.load(name).log_prob(["a"]) == pytest.approx(math.log(0.7 * 0.45), abs=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\n\\end\\\n", "", "may be cut off"),
        ("-0.346787\ta </s>\n\n\\end\\\n", "", "cut off after 2 of its 3 2-grams"),
        ("1=5", "1=6", "fewer 1-grams"),
        ("2=3", "2=2", "more 2-grams"),
        ("2=3", "2=300000000", "past the limit"),
        ("ngram 2", "ngram 3", "where `ngram 2=COUNT` should be"),
        ("-1\ta a", "-1,5\ta a", "-1,5.*no number"),
        ("-1\ta a", "0.5\ta a", "above 1"),
        ("-1\ta a", "-1\ta z", "not among the 1-grams"),
        ("-1\ta a", "-1\ta </s>", "twice"),
        ("-1\ta a", "-1\ta", "is no 2-gram"),
        ("\t</s>\n", "\tend\n", "has no </s>"),
        ("\\data\\", "mmap lm http://", "binary format"),
    ],
)
def test_a_bad_file_is_named(tmp_path, old, new, message):
    (tmp_path / "m.arpa").write_text(SMALL.replace(old, new), "utf-8")
    with pytest.raises(cb.CalibrantError, match=f"m.arpa.*{message}"):
        cb.load(tmp_path / "m.arpa")


def unigrams(name, start="", **probabilities):
    rows = {"</s>": probabilities.pop("end"), "<unk>": probabilities.pop("unk"), **probabilities}
    lines = "".join(f"{math.log10(p):.7f}\t{word}\n" for word, p in rows.items())
    Path(name).write_text(f"{start}\\data\\\nngram 1={len(rows) + 1}\n\n\\1-grams:\n-99\t<s>\n{lines}\n\\end\\\n")
    return name


def test_sentences_that_have_their_markers_get_no_more(cli):
    model = cb.load(unigrams("m.arpa", end=0.5, unk=0.25, fox=0.25))
    assert np.exp(model.log_prob(["<s> fox </s>", "fox </s>", "<s> fox", "fox"])) == pytest.approx([1 / 8] * 4)
    with pytest.raises(cb.CalibrantError, match="compile-lm"):
        cb.load(unigrams("i.arpa", "iARPA\n\n", end=0.5, unk=0.5))


def test_a_model_that_is_no_distribution_or_loses_words_is_scored_and_wins_nothing(cli):
    Path("d.txt").write_text("".join("fox " * (1 + at % 3) + "\n" for at in range(30)))
    unigrams("true.arpa", end=0.3, unk=0.1, fox=0.6), unigrams("low.arpa", end=0.1, unk=0.1, fox=0.2)
    unigrams("high.arpa", end=0.9, unk=0.1, fox=0.9), unigrams("empty.arpa", end=0.3, unk=0.7)
    cli("score", "high.arpa", "--data", "d.txt", "--samples", 128, "-o", "high.parquet")
    assert cb.load("high.parquet").origin.excess_mass == pytest.approx(0.9)
    result = cb.run(["true.arpa", "low.arpa", "high.arpa", "empty.arpa"], "d.txt", loss="log", samples=128)
    assert {pair.b: pair.winner for pair in result.comparisons[:3]} == {"low": "true", "high": None, "empty": None}
    assert result.ranking[0].name == "true"
    assert result.models["high"].losses["log"].raw.mean == pytest.approx(-3 * math.log(0.9))
    bits = result.models["empty"].bits_per_byte
    assert math.isnan(bits.mean) and bits.low > 0 and bits.high == math.inf
