"""NGram against nltk.lm: python benchmarks/ngram.py [WORDS.csv [TEXT.jsonl]]. By default, the demo's words."""

import csv
import json
import sys
import tracemalloc
from pathlib import Path

import numpy as np
from nltk.lm import MLE
from nltk.lm.preprocessing import pad_both_ends, padded_everygram_pipeline
from nltk.util import ngrams
from timing import best

import calibrant as cb
from calibrant._jobs.experiment import build_noisy_words


def with_nltk(words):
    model = MLE(3)
    model.fit(*padded_everygram_pipeline(3, words))
    return [
        sum(model.logscore(gram[-1], gram[:-1]) for gram in list(ngrams(pad_both_ends(word, 3), 3))[:-1])
        for word in words
    ]


def megabytes(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    return peak


def main(table=None, text=None):
    if table:
        words, probs = zip(*list(csv.reader(Path(table).read_text().splitlines()))[1:], strict=True)
    else:
        words, probs = (target := build_noisy_words()[0]).outcomes, np.exp(target.log_prob(target.outcomes))
    words, probs = list(words), np.array(probs, float)

    def fit(data=words, weights=probs, **options):
        return cb.NGram.fit(data, weights, smoothing=0, **options)

    more, heavier = [word + letter for letter in "etaoinshrd" for word in words], np.tile(probs, 10)
    more = [word[1:] for word in more]  # ten times the strings, of the same lengths
    times = best(
        ours=lambda: fit().log_prob(words),
        plain=fit,
        loglog=lambda: fit(loss="loglog"),
        spectrum=lambda: fit().spectrum(),
        tenfold=lambda: fit(more, heavier).log_prob(more),
    )
    times |= best(1, nltk=lambda: with_nltk(words))
    print(
        f"{len(words):,} words, fitted and scored: "
        f"{times['ours'] * 1e3:.0f} ms, {times['nltk'] / times['ours']:.0f}x as fast as nltk.lm"
    )
    print(
        f"over the plain fit ({times['plain'] * 1e3:.0f} ms): "
        f"loglog {times['loglog'] / times['plain']:.1f}x, spectrum {times['spectrum'] / times['plain'] - 1:.1f}x"
    )
    print(
        f"ten times the data: {times['tenfold'] / times['ours']:.1f}x the time, "
        f"{megabytes(lambda: fit(more, heavier)) / megabytes(fit):.1f}x the memory"
    )
    if text:
        articles = [json.loads(line)["text"] for line in Path(text).read_text().splitlines()]
        print(f"word 5-gram: {megabytes(lambda: cb.NGram.fit(articles, order=5, unit='word')):.0f} MB at its peak")


if __name__ == "__main__":
    main(*sys.argv[1:])
