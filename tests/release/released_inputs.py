"""Seeded inputs. The pins were recorded from exactly these, so they share nothing with the other tests."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from pins import RELEASE

SYLLABLES = ("ka", "lo", "mi", "tré", "su", "ne")
VOCABULARY = [first + second + "nomenon" for first in SYLLABLES for second in SYLLABLES[:5]]


def zipf(size, exponent=1.0):
    """The offset keeps probabilities off the edges of cells, where the last digit would pick the side."""
    weights = (np.arange(size) + 1.137) ** -exponent
    return weights / weights.sum()


def draws(count, seed=0, size=300):
    return np.random.default_rng(seed).choice(size, count, p=zipf(size))


def words(count, seed=0):
    """Short words, with letters of uneven frequency."""
    rng = np.random.default_rng(seed)
    letters = rng.choice(list("eatsé"), (count, 6), p=zipf(5))
    return ["".join(row[:length]) for row, length in zip(letters, rng.integers(1, 7, count), strict=True)]


def texts(count, seed=0, longest=25):
    """Lines of the tiny language model's words."""
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(VOCABULARY, length, p=zipf(30))) for length in rng.integers(2, longest, count)]


def write(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines), "utf-8", newline="\n")


def write_documents(name, lines, documents):
    write(name, (json.dumps({"text": line, "document": f"d{row % documents}"}) for row, line in enumerate(lines)))


def write_tables():
    """Two tables of 60 words, and draws from the first as lines, as counts and as exact probabilities."""
    names = list(dict.fromkeys(words(300)))[:60]
    for name, exponent in (("truth", 1.0), ("sharp", 1.6)):
        counts = (zipf(60, exponent) * 100_003).astype(int)
        write(f"{name}.csv", ["word,count", *(f"{word},{count}" for word, count in zip(names, counts, strict=True))])
    rows = draws(1500, size=60)
    write("draws.txt", (names[row] for row in rows))
    write("counts.csv", ["word,count", *(f"{names[row]},{count}" for row, count in enumerate(np.bincount(rows)))])
    write("probs.csv", ["word,prob", *(f"{names[row]},{prob:.8f}" for row, prob in enumerate(zipf(60)))])


def tiny():
    """Put the tiny language model in the current folder, and return its relative name."""
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    shutil.copytree(RELEASE / "tiny", "tiny", dirs_exist_ok=True)
    return "tiny"
