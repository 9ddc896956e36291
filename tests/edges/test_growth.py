"""What keeps memory and work in proportion to a job changes no result."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from worlds import assert_same

import calibrant as cb
from calibrant._base.options import ReadOptions
from calibrant._files.data import reading
from calibrant._files.open import columnar
from calibrant._files.tabular.roles import DataUse
from calibrant._logits import rows


def test_a_pass_for_each_field_gives_what_one_for_all_does(rng, monkeypatch):
    logits, targets = rng.normal(size=(3000, 4)), rng.integers(4, size=3000)
    fields = {name: rng.integers(size, size=3000) for name, size in (("a", 4), ("b", 3), ("c", 2))}

    def evaluate():
        scores = cb.from_logits(2 * logits, targets, slices=fields, by_class=True)
        return cb.evaluate(scores, losses="log", by=[*fields, "class"]).to_dict()

    wanted = evaluate()
    assert all(part["models"]["model"]["calibration"] for part in wanted["slices"])
    monkeypatch.setattr(rows, "_MAX_JOINT_STRATA", 10)
    assert_same(evaluate(), wanted, rel=1e-5)


@pytest.mark.parametrize("wide", [["long " * 200] * 5000, [[0.01] * 100] * 5000], ids=["repeated text", "lists"])
def test_parquet_is_read_in_batches_of_bounded_size(wide, tmp_path, monkeypatch):
    table = pa.table({"number": range(5000), "kind": ["a", None] * 2500, "wide": wide})
    pq.write_table(table, tmp_path / "t.parquet")
    monkeypatch.setattr(columnar, "_BATCH_BYTES", 500_000)
    batches = list(map(pa.table, columnar.read_parquet(tmp_path / "t.parquet")))
    assert pa.concat_tables(batches).to_pydict() == table.to_pydict()
    assert max(batch.nbytes for batch in batches) < 2_100_000 and len(batches[0]) >= 1000


def test_a_short_first_line_does_not_make_a_batch_large(tmp_path, monkeypatch):
    lines = ["Title", *(f"{number} " + "word " * 200 + "end" for number in range(100))]
    (tmp_path / "d.txt").write_text("\n".join(lines))
    monkeypatch.setattr(reading, "_BATCH_CHARACTERS", 3200)
    batches = [
        batch.outcomes for batch in reading.read_data([tmp_path / "d.txt"], ReadOptions(format="lines"), DataUse.PROSE)
    ]
    assert np.concatenate(batches).tolist() == lines and max(map(len, batches)) < 20


def test_of_many_models_a_slice_compares_the_first_and_the_leaders(rng):
    base, topics = rng.uniform(2, 4, 200), np.array(["code", "prose"])[np.arange(200) % 2]
    shifts = {f"m{number}": np.full(200, number / 100) for number in range(10)}
    shifts |= {"leader": np.full(200, -0.2), "coder": np.where(topics == "code", -0.5, 0.5)}
    models = {
        name: cb.Scores(-base - shift - rng.normal(0, 0.01, 200), slices={"topic": topics})
        for name, shift in shifts.items()
    }
    result = cb.evaluate(models, losses="log", by="topic")
    assert {part.value: len(part.comparisons) for part in result.slices} == {"code": 11 + 10 + 9, "prose": 11 + 10}
    rows = {line.split()[0]: line.split()[-1] for line in repr(result).splitlines() if line.strip()}
    assert (rows["code"], rows["prose"]) == ("coder", "leader")
