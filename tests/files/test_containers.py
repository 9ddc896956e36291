"""What files come wrapped in, and the limits on unpacking it."""

import bz2
import gzip
import io
import lzma
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file
from worlds import assert_same, only

import calibrant as cb
from calibrant._files.open import containers

CSV = b"word,logprob\nfox,-1.0\nowl,-3.0\n"
TABLE = pa.table({"word": ["fox", "owl"], "logprob": [-1.0, -3.0]})
PACKERS = {
    "gz": gzip.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "bz2": bz2.compress,
    "xz": lzma.compress,
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(name, content):
    Path(name).write_bytes(content)
    return name


def arrow(table, new=pa.ipc.new_file, compression=None):
    with new(sink := io.BytesIO(), table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table)
    return sink.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(sink := io.BytesIO())
    return sink.getvalue()


def parquet():
    pq.write_table(TABLE, sink := io.BytesIO())
    return sink.getvalue()


def assert_clean(name, **options):
    assert_same(cb.run({"s": name}, **options).to_dict(), cb.run(put("s.csv", CSV)).to_dict())


INSIDE = {
    "csv": CSV,
    "parquet": parquet(),
    "feather": arrow(TABLE, compression="lz4"),
    "xlsx": workbook(scores=[["Run 7"], [], [None, "Word", "Log prob"], [None, "fox", -1], [None, "owl", -3.0]]),
}


@pytest.mark.parametrize("ending", PACKERS)
@pytest.mark.parametrize("kind", INSIDE)
def test_any_table_in_any_compression(kind, ending):
    assert_clean(put(f"s.{kind}.{ending}", PACKERS[ending](INSIDE[kind])))
    assert list(cb.run(f"s.{kind}.{ending}").models) == ["s"]


@pytest.mark.parametrize("ending", PACKERS)
def test_joined_streams_are_all_read_and_a_cut_one_is_refused(ending):
    pack = PACKERS[ending]
    assert_clean(put("joined", pack(CSV[:22]) + pack(CSV[22:])))
    with pytest.raises(cb.CalibrantError, match="damaged"):
        cb.run(put("cut", pack(CSV)[:-6]))


@pytest.mark.parametrize("ending", PACKERS)
@pytest.mark.parametrize("name", ["s.csv", "s.jsonl"])
def test_damage_far_into_a_compressed_file_is_reported(name, ending, rng):
    row = "{}\n" if name == "s.csv" else '{{"nll": {}}}\n'
    text = "nll\n" * (name == "s.csv") + "".join(map(row.format, rng.random(20_000)))
    packed = PACKERS[ending](text.encode())
    half = len(packed) // 2
    for content in (packed[:half], packed[:half] + b"\xff" * half):
        with pytest.raises(cb.CalibrantError, match=f"{name}.* damaged"):
            cb.run(put(f"{name}.{ending}", content))


@pytest.mark.parametrize(("ending", "name"), [("gz", "gzip"), ("zst", "zstd"), ("bz2", "bzip2"), ("xz", "xz")])
def test_the_content_tells_the_compression_whatever_the_name(ending, name):
    assert only(cb.run(put("s.csv.gz", PACKERS[ending](CSV)))).source.format == f"CSV in {name}"
    assert only(cb.run(put(f"s.csv.{ending}", CSV))).source.format == "CSV"
    with pytest.raises(cb.CalibrantError, match="compressed twice"):
        cb.run(put("twice", PACKERS[ending](gzip.compress(CSV))))


def test_zstd_that_starts_with_a_skippable_frame_as_pzstd_writes_it():
    assert_clean(put("s.csv.zst", b"\x50\x2a\x4d\x18\x04\0\0\0abcd" + PACKERS["zst"](CSV)))


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("words", [pa.string_view(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())])
def test_arrow(new, words):
    assert_clean(put("s.arrow", arrow(TABLE.set_column(0, "word", pa.array(["fox", "owl"], words)), new, "zstd")))


def test_a_workbook_of_several_sheets_asks_which():
    put("s.xlsx", workbook(notes=[["Run 7"]], scores=[["word", "logprob"], ["fox", -1], ["owl", -3]]))
    with pytest.raises(cb.CalibrantError, match="'notes', 'scores'; choose one with --sheet"):
        cb.run("s.xlsx")
    assert_clean("s.xlsx", sheet="scores")
    assert only(cb.run("s.xlsx", sheet="scores")).source.format == "xlsx, sheet scores"


def test_a_workbooks_numbers_and_text_keep_their_meaning():
    put("m.xlsx", workbook(counts=[["word", "count"], [404, 3], ["007", 1], ["a, b\nc", 4]]))
    put("d.xlsx", workbook(held=[["text"], [404], ["a, b\nc"]]))
    assert only(cb.run("m.xlsx", "d.xlsx")).losses["log"].raw.mean == pytest.approx(-np.log([3 / 8, 1 / 2]).mean())
    put("s.xlsx", workbook(scores=[["word", "nll"], ["fox", 1.125], ["owl", "2,875"]]))
    assert only(cb.run("s.xlsx", decimal=",")).losses["log"].raw.mean == 2


def test_safetensors(rng):
    logits, labels = rng.normal(size=(6, 5, 9)).astype("f4"), rng.integers(9, size=(6, 5))
    labels[0, :2] = -100
    save_file({"logits": logits, "labels": labels}, "model.safetensors")
    right = cb.evaluate(cb.from_logits(logits, labels, documents=list("012345")))
    assert_same((found := cb.run("model.safetensors")).to_dict(), right.to_dict())
    assert only(found).source.left_out == {"padded or masked positions": 2}


def test_safetensors_in_bfloat16():
    torch = pytest.importorskip("torch")
    import safetensors.torch

    logits, labels = torch.linspace(-9, 9, 60).reshape(6, 10).bfloat16(), torch.arange(6)
    safetensors.torch.save_file({"logits": logits, "labels": labels}, "s.safetensors")
    right = torch.nn.functional.cross_entropy(logits.double(), labels).item()
    assert only(cb.run("s.safetensors")).losses["log"].raw.mean == pytest.approx(right)
    torch.save({"logits": logits}, "s.pt")
    with pytest.raises(cb.CalibrantError, match="safetensors"):
        cb.run("s.pt")


def test_a_pickle_is_not_opened():
    class Marks:
        def __reduce__(self):
            return Path("opened").touch, ()

    with pytest.raises(cb.CalibrantError, match="pickle"):
        cb.run(put("s.pkl.gz", gzip.compress(pickle.dumps(Marks()))))
    assert not Path("opened").exists()


@pytest.mark.parametrize("ending", ["zst", "bz2", "xz"])
def test_the_limit_on_unpacking(ending, monkeypatch):
    monkeypatch.setattr(containers, "UNPACKED_ALLOWANCE", 1 << 20)
    with pytest.raises(cb.CalibrantError, match="unpacks to more than the limit"):
        cb.run(put("bomb", PACKERS[ending](b"-1\n" * (1 << 20))))


def sheet_of(cells, shared=""):
    """A workbook with this XML in its one sheet."""
    with zipfile.ZipFile(io.BytesIO(workbook())) as plain, zipfile.ZipFile(sink := io.BytesIO(), "w", 8) as made:
        for name in set(plain.namelist()) - {"xl/worksheets/sheet1.xml", "xl/sharedStrings.xml"}:
            made.writestr(name, plain.read(name))
        made.writestr("xl/worksheets/sheet1.xml", f"<worksheet><sheetData>{cells}</sheetData></worksheet>")
        made.writestr("xl/sharedStrings.xml", f"<sst><si><t>{shared}</t></si></sst>")
    return sink.getvalue()


def repeated_text():
    return pa.table(
        {"word": pa.DictionaryArray.from_arrays(np.zeros(100_000, "i1"), ["x" * 20_000]), "nll": np.ones(100_000)}
    )


BOMBS = {
    **{ending: lambda pack=PACKERS[ending]: pack(b"-1\n" * (1 << 23)) * 400 for ending in ("zst", "bz2", "xz")},
    "one line in zstd": lambda: PACKERS["zst"](b"1" * (100 << 20)),
    "blank lines in zstd": lambda: PACKERS["zst"](b"\n" * (100 << 20)),
    "arrow in zstd": lambda: arrow(pa.table({"nll": np.zeros(1 << 27)}), compression="zstd"),
    "arrow in lz4": lambda: arrow(pa.table({"nll": np.zeros(1 << 27)}), pa.ipc.new_stream, "lz4"),
    "arrow dictionary": lambda: arrow(repeated_text()),
    "safetensors header": lambda: (1 << 31).to_bytes(8, "little") + b"{}",
    "safetensors shape": lambda: (
        (64).to_bytes(8, "little") + b'{"a":{"dtype":"F32","shape":[9999999999],"data_offsets":[0,4]}}'.ljust(68)
    ),
    "xlsx of spaces": lambda: sheet_of(" " * (400 << 20)),
    "xlsx of two far cells": lambda: sheet_of('<row><c r="A1"><v>1</v></c><c r="XFD1048576"><v>1</v></c></row>'),
    "xlsx of one text": lambda: sheet_of('<row><c t="s"><v>0</v></c></row>' * 100_000, "x" * 30_000),
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("name", BOMBS)
def test_a_bomb_is_refused_in_little_memory(name):
    script = (
        "import atexit, calibrant._cli as cli\n"
        "atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]))\n"
        "cli.main(['evaluate', 'bomb'])"
    )
    put("bomb", BOMBS[name]())
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and ("limit" in done.stderr or "damaged" in done.stderr), done.stderr
    assert int(done.stdout) < 1 << 20


@pytest.mark.parametrize("ending", PACKERS)
def test_a_file_compressed_in_parts_is_read_whole_or_refused(ending):
    first, second = (PACKERS[ending](part) for part in (b"logprob\n-1\n", b"-3\n"))
    assert only(cb.run(put(f"a.csv.{ending}", first + second))).losses["log"].raw.mean == 2
    with pytest.raises(cb.CalibrantError, match="it is damaged"):
        cb.run(put(f"b.csv.{ending}", first + b"\xff" + second[1:]))
