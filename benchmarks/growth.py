"""How time and memory grow with models, slices, rows and fields, and on wide files: python benchmarks/growth.py"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import feather
from timing import apart, peak_megabytes, ratios, turns

import calibrant as cb
from calibrant._base.options import ReadOptions
from calibrant._files.data.dataset import read_dataset
from calibrant._files.tabular.roles import DataUse

rng = np.random.default_rng(0)


def prepare(with_documents, models=3, slices=10, rows=20_000):
    logits, targets = rng.normal(size=(rows, 10)), rng.integers(10, size=rows)
    documents = np.arange(rows) // 10
    options = {"documents": documents if with_documents else None, "slices": {"topic": documents % slices}}
    scores = {
        f"m{n}": cb.from_logits(logits + rng.normal(size=logits.shape), targets, **options) for n in range(models)
    }
    return partial(cb.evaluate, scores, by="topic")


def time_growth(with_documents):
    jobs = {"usual": {}, "models": {"models": 30}, "slices": {"slices": 100}, "rows": {"rows": 200_000}}
    times = turns(9, **{name: prepare(with_documents, **sizes) for name, sizes in jobs.items()})
    print(f"With{'' if with_documents else 'out'} documents, the usual job takes {min(times['usual']):.2f} s")
    for name in ("models", "slices", "rows"):
        print(f"Ten times the {name}: {ratios(times, name, 'usual')}")


def measure_memory(folder):
    fields = {name: rng.integers(size, size=10**6) for name, size in (("a", 50), ("b", 20), ("c", 10))}
    logits, targets = rng.standard_normal((10**6, 4), dtype="f4"), rng.integers(4, size=10**6)
    np.savez(folder / "fields.npz", logits=logits, targets=targets, **fields)
    (one,), (three,) = (apart(__file__, folder / "fields.npz", *names) for names in ("a", "abc"))
    print(f"One field takes {one:.0f} MB, and three take {three:.0f} MB")

    text = pa.DictionaryArray.from_arrays(np.zeros(100_000, np.int32), ["word " * 2000])
    table = pa.table({"logprob": -rng.random(100_000), "notes": text})
    pq.write_table(table, folder / "text.parquet", store_schema=False)
    probabilities = pa.FixedSizeListArray.from_arrays(rng.dirichlet(np.ones(1000), 50_000).ravel(), 1000)
    table = pa.table({"probs": probabilities, "label": rng.integers(1000, size=50_000)})
    pq.write_table(table, folder / "lists.parquet", store_schema=False)
    feather.write_feather(table, folder / "lists.arrow", chunksize=10_000)
    with (folder / "lines.txt").open("w") as file:
        file.writelines(["Title\n", *["word " * 2079 + "end.\n"] * 40_000])
    for name in ("text.parquet", "lists.parquet", "lists.arrow", "lines.txt"):
        print(f"{name}: {apart(__file__, folder / name)[0]:.0f} MB")


if sys.argv[1:]:
    if sys.argv[1].endswith(".txt"):
        read_dataset([sys.argv[1]], ReadOptions(format="lines"), DataUse.PROSE)
    else:
        cb.run(sys.argv[1], by=sys.argv[2:], losses="log")
    print(peak_megabytes())
else:
    time_growth(with_documents=True)
    time_growth(with_documents=False)
    with tempfile.TemporaryDirectory() as folder:
        measure_memory(Path(folder))
