"""What keeps memory and work in proportion to a job changes no result."""

import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv, feather
from worlds import assert_same, only

import calibrant as cb
from calibrant._base.options import ReadOptions
from calibrant._core.fields import SliceRequest
from calibrant._files.data import dataset, reading
from calibrant._files.open import columnar
from calibrant._files.open.streams import open_input
from calibrant._files.tabular.roles import DataUse
from calibrant._logits import rows
from calibrant._stats.intervals import TIE_TOLERANCE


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


WRITERS = {"parquet": pq.write_table, "arrow": feather.write_feather}


@pytest.fixture
def small_batches(monkeypatch):
    """Make batches of 1,024 rows, and return the columns of each one that is read."""
    read, convert = [], columnar._to_plain_columns
    monkeypatch.setattr(columnar, "_BATCH_BYTES", 4000)
    monkeypatch.setattr(columnar, "_to_plain_columns", lambda batch: read.append(batch.schema.names) or convert(batch))
    return read


def make_table(layout, rng, rows=6000):
    labels, topics = rng.integers(3, size=rows), rng.choice(["news", "code"], rows)
    probabilities = 0.5 * np.eye(3)[labels] + 0.5 * rng.dirichlet(np.ones(3), rows)
    columns = {
        "scores": {"logprob": -rng.random(rows), "document": np.arange(rows) // 7, "loss_mask": rng.random(rows) < 0.9},
        "lists": {"logprobs": (-rng.random((rows, 3))).tolist()},
        "classes": {"label": labels, **{f"p_{name}": probabilities[:, n] for n, name in enumerate("abc")}},
        "joined": {"id": np.arange(rows), "probs": probabilities.tolist()},
    }[layout]
    unused = {"embedding": rng.normal(size=(rows, 4)).tolist(), "notes": [f"note {n}" for n in range(rows)]}
    return pa.table(columns | {"topic": topics} | unused), pa.table({"id": np.arange(rows), "label": labels})


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("layout", ["scores", "lists", "classes", "joined"])
def test_unused_columns_are_read_only_at_the_start(layout, suffix, rng, tmp_path, request):
    table, targets = make_table(layout, rng)
    WRITERS[suffix](table, path := tmp_path / f"t.{suffix}")
    csv.write_csv(targets, tmp_path / "targets.csv")
    options = {"by": "topic", "losses": "log", "targets": tmp_path / "targets.csv" if layout == "joined" else None}
    wanted = cb.run(path, **options).to_dict()
    read = request.getfixturevalue("small_batches")
    assert_same(cb.run(path, **options).to_dict(), wanted, rel=1e-6)
    assert "embedding" in read[0] and "topic" in read[-1] and "embedding" not in read[-1]


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_total_row_is_found_by_a_label_in_a_column_that_was_skipped(suffix, rng, tmp_path, small_batches):
    values = -rng.random(5000)
    table = pa.table({"logprob": [*values, values.mean()], "remark": [*(f"r{n}" for n in range(5000)), "Mean"]})
    WRITERS[suffix](table, path := tmp_path / f"t.{suffix}")
    with pytest.raises(cb.CalibrantError, match=r"row 5001.*--total-row drop"):
        cb.run(path, document_column="none")
    assert ["logprob"] in small_batches


def test_a_mean_is_found_in_a_batch_of_its_own(rng, tmp_path):
    values = -rng.random(20)
    parts = {"logprob": values, "remark": ["r"] * 20}, {"logprob": [values.mean()], "remark": ["Mean"]}
    feather.write_feather(pa.concat_tables(map(pa.table, parts)), tmp_path / "t.arrow")
    assert only(cb.run(tmp_path / "t.arrow", document_column="none", total_row="drop")).observations == 20


@pytest.mark.parametrize("last_row", ["Total,-13.5", "Mean,-2.25"])
def test_a_total_of_several_files_is_found_in_the_last(last_row, tmp_path):
    (tmp_path / "x0.csv").write_text("token,logprob\na,-1\nb,-2\nc,-4\n")
    (tmp_path / "x1.csv").write_text(f"token,logprob\nd,-1\ne,-3\nf,-2.5\n{last_row}\n")
    with pytest.raises(cb.CalibrantError, match="--total-row drop"):
        cb.run(tmp_path / "x*.csv")
    assert only(cb.run(tmp_path / "x*.csv", total_row="drop")).losses["log"].raw.mean == pytest.approx(2.25)


def test_many_sets_of_candidates_are_not_taken_for_copies_by_chance(rng, tmp_path):
    users, items = np.indices((40_000, 2)).reshape(2, -1)
    table = pa.table({"user": users, "item": items, "score": rng.normal(size=len(users)), "label": items})
    pq.write_table(table, tmp_path / "t.parquet")
    assert only(cb.run(tmp_path / "t.parquet", candidates="user")).documents == 40_000


def test_a_failed_read_ends_only_once_the_parser_has_let_go_of_its_stream(tmp_path):
    (tmp_path / "t.csv").write_text("logprob\n-1\n")
    read_later = []

    def fail_while_reading_ahead(stream):
        def read(own):
            time.sleep(0.3)
            read_later.append(own.read())

        threading.Thread(target=read, args=[stream]).start()
        del stream
        raise ValueError("a bad row")

    with open_input(str(tmp_path / "t.csv"), ReadOptions()) as file, pytest.raises(ValueError, match="a bad row"):
        list(file.read_with(fail_while_reading_ahead))
    assert read_later == [b""]


def test_data_has_the_same_checksum_whichever_fields_are_asked_for(rng, tmp_path, small_batches, monkeypatch):
    monkeypatch.setattr(dataset, "_MAX_BYTES_IN_MEMORY", 0)
    table = make_table("lists", rng)[0].select(["notes", "topic", "embedding"]).rename_columns({"notes": "text"})
    pq.write_table(table, tmp_path / "d.parquet")
    plain, sliced = (
        dataset.read_dataset([tmp_path / "d.parquet"], ReadOptions(), DataUse.PROSE, request)
        for request in (SliceRequest(), SliceRequest.of("topic"))
    )
    assert plain.settings == sliced.settings and small_batches[-1] == ["text", "topic"]
    assert np.concatenate([batch.fields["topic"] for batch in sliced]).tolist() == table["topic"].to_pylist()


@pytest.mark.parametrize("rows_before", [0, 100, 300_000])
def test_the_limit_on_a_row_holds_wherever_it_lies(rows_before, tmp_path):
    def read(size):
        (tmp_path / "t.csv").write_text("logprob,notes\n" + "-1.5,a\n" * rows_before + f"-1,{'x' * size}\n-2,b\n-3,c\n")
        return cb.run(tmp_path / "t.csv", document_column="none", losses="log")

    assert only(read((4 << 20) - 3)).observations == rows_before + 3
    with pytest.raises(cb.CalibrantError, match="past the limit of 4 MiB"):
        read((4 << 20) - 2)


@pytest.mark.parametrize(("end", "encoding"), [("\n", None), ("\r\n", "utf-16"), ("\r", None)])
def test_the_limit_on_blank_lines_holds_late_in_a_table(end, encoding, tmp_path):
    def read(blank_lines):
        text = "logprob\n" + "-1.5\n" * 100 + "\n" * blank_lines + "-1\n" + "\n" * 1000 + "-2\n"
        (tmp_path / "t.csv").write_text(text, encoding, newline=end)
        return cb.run(tmp_path / "t.csv", encoding=encoding, losses="log")

    assert only(read(2_000_000)).observations == 102
    with pytest.raises(cb.CalibrantError, match="limit of 2,000,000 blank lines"):
        read(2_000_001)


@pytest.mark.parametrize("lead", [0.001, 0.05, 1.0])
def test_the_rows_to_overturn_are_those_that_a_whole_sort_finds(lead, rng):
    gaps = rng.normal(size=50_000)
    gaps += lead - gaps.mean()
    models = {"a": cb.Scores(-10 - gaps), "b": cb.Scores(np.full(len(gaps), -10.0))}
    mean_gaps_left = (gaps.sum() - np.cumsum(np.sort(gaps)[:0:-1])) / np.arange(len(gaps) - 1, 0, -1)
    wanted = 1 + np.argmax(mean_gaps_left < -TIE_TOLERANCE * (10 + lead))
    assert cb.evaluate(models, losses="log").comparisons[0].documents_to_overturn == wanted
