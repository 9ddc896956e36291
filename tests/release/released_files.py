"""The commands that wrote the release's saved files, and the ways of reading those files that are pinned."""

import numpy as np
import pyarrow.parquet as pq
from pins import FLOAT32, FLOAT64, MIXED, run, without_checksums
from released_inputs import draws, texts, tiny, words, write, write_documents, write_tables

import calibrant as cb


def long_outcomes():
    """A table's shard holds 4 Mi characters, so long outcomes fill one with few rows."""
    return [f"{word} " * (8000 // (len(word) + 1)) for word in list(dict.fromkeys(words(50)))[:12]]


def write_long_draws():
    outcomes = long_outcomes()
    write("long.txt", (outcomes[row] for row in draws(700, size=12)))


def write_articles():
    """Two shards for a language model, which has 16 Ki characters in each."""
    tiny()
    write_documents("articles.jsonl", texts(10) * 20, 7)


def write_lines():
    tiny()
    write("lines.txt", texts(8))


# The checkpoints of release 5a84ff0: what writes their inputs, and their commands.
LATER_CHECKPOINTS = {
    "against-a-reference": (
        write_articles,
        "evaluate m=hf:tiny,temperature=2 --reference hf:tiny --sketch 8 --data articles.jsonl --dtype float64",
    ),
    "joined": (write_articles, "evaluate m=hf:tiny --data articles.jsonl --protocol joined --by position"),
    "table": (write_tables, "evaluate m=sharp-table --data draws.txt --loss log --loss quadratic"),
}

# For each folder of shards of release 68b900e: what writes its inputs, the command, and the tolerance of its result.
# The tables are saved ones, because a manifest has a checksum of their logarithms, whose last digit may vary.
RESUMED = {
    "language-model.parquet.parts": (
        write_articles,
        "score hf:tiny --data articles.jsonl -o language-model.parquet",
        FLOAT32,
    ),
    "table.parquet.parts": (write_long_draws, "score long-table --data long.txt -o table.parquet", FLOAT64),
    "language-model-checkpoint": (
        write_articles,
        "evaluate hf:tiny warm=hf:tiny,temperature=2 --data articles.jsonl --dtype float64 "
        "--checkpoint language-model-checkpoint --json",
        MIXED,
    ),
    "table-checkpoint": (
        write_tables,
        "evaluate truth-table sharp-table --data draws.txt --checkpoint table-checkpoint --json",
        FLOAT64,
    ),
}


def shortened(value):
    return value[:20] if isinstance(value, str) else value


def read_scores(name, *losses):
    scores, columns = cb.load(name), pq.read_table(name)
    step = len(scores) // 40 + 1
    return {
        "rows": len(scores),
        "logprob": scores.logprob[::step],
        "columns": {key: list(map(shortened, values[::step])) for key, values in columns.to_pydict().items()},
        "evaluation": cb.evaluate(scores, losses=("log", "shifted-loglog", "linear", *losses)),
    }


def finish(folder):
    """Run the command that a folder of shards belongs to, and return its result."""
    ran = run(RESUMED[folder][1])
    assert ran["status"] == 0, ran["stderr"]
    return ran["json"] if "json" in ran else read_scores(folder.removesuffix(".parts"))


def language_model_scores():
    name = "language-model-scores.parquet"
    return read_scores(name, "quadratic") | {"command": run(f"evaluate {name} --loss quadratic --json")}


def table_scores():
    name = "table-scores.parquet"
    return read_scores(name, "quadratic") | {"command": run(f"evaluate {name} --loss quadratic --json")}


def old_table_scores_beside_new():
    write_tables()
    run("score truth.csv --data counts.csv -o new.parquet")
    return without_checksums(run("evaluate table-scores.parquet new.parquet --json"))


def old_language_model_scores_beside_new():
    """Pairing checks the digests, so new scores must have the digests that the release gave these texts."""
    write_lines()
    write("other.txt", [*texts(8)[:7], " ".join(reversed(texts(8)[7].split()))])
    for name in ("lines", "other"):
        run(f"score hf:tiny,temperature=2 --data {name}.txt -o {name}.parquet")
    return [run(f"evaluate language-model-scores.parquet {name}.parquet --json") for name in ("lines", "other")]


def calibrated_integers():
    model = cb.load("calibrated-integers")
    return {
        "certificate": model.certificate,
        "repair": model.repair,
        "log_prob": model.log_prob(np.arange(0, 320, 16)),
        "sample": model.sample(20, rng=0),
        "evaluation": cb.evaluate(cb.score(model, draws(400, seed=1))),
        "command": run("sample calibrated-integers --seed 0 -n 5 --json"),
    }


def calibrated_language_model():
    write_lines()
    model = cb.load("calibrated-language-model")
    scores = cb.score(model, texts(8))
    return {
        "map": model.logit_map,
        "logprob": scores.logprob[:40],
        "evaluation": cb.evaluate(scores),
        "saved settings": run("evaluate calibrated-language-model --data lines.txt --json"),
        "other settings": run("evaluate calibrated-language-model --data lines.txt --window 12 --json"),
    }


# Each runs in a folder with a copy of the saved files.
OPENED = {
    function.__name__: (function, tolerance)
    for function, tolerance in (
        (language_model_scores, FLOAT64),
        (table_scores, FLOAT64),
        (old_table_scores_beside_new, FLOAT64),
        (old_language_model_scores_beside_new, FLOAT32),
        (calibrated_integers, FLOAT64),
        (calibrated_language_model, MIXED),
    )
}
