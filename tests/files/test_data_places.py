"""Named data, and folders of documents."""

import gzip
from pathlib import Path

import pytest
from worlds import write_rows

from calibrant import CalibrantError
from calibrant._base.options import ReadOptions
from calibrant._files.data.reading import Data, read_data
from calibrant._files.tabular.roles import DataUse


def read(*given):
    return Data.concat(read_data(given, ReadOptions(), DataUse.PROSE))


def put(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def test_each_file_of_a_folder_is_one_document(cli):
    put(
        {
            "docs/10.txt": b"\xef\xbb\xbften\r\n\r\nlines\r\n",
            "docs/9.md": b"word,count\na,1",
            "docs/more/a.txt.gz": gzip.compress(b"packed"),
        }
    )
    put({"docs/empty.txt": b"\n", "docs/.DS_Store": b"\0", "docs/.git/HEAD": b"ref", "other/9.md": b"other"})
    found = read("docs")
    assert dict(zip(found.ids, found.outcomes, strict=True)) == {
        "9.md": "word,count\na,1",
        "10.txt": "ten\n\nlines\n",
        "more/a.txt.gz": "packed",
    }
    assert found.ids[0] == "9.md" and found.source.left_out == {"empty files": 1}
    assert len(set(read("docs", "other").ids)) == 4


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"d/a.jsonl": b'{"text": "a"}'}, r"'d/\*.jsonl'"),
        ({"d/a.json": b'{"text": "a"}'}, r"'d/\*.json'"),
        ({"d/a.txt": b""}, "all empty"),
        ({"d/.a": b"a"}, "holds no file"),
        ({"d/a.png": b"\x89PNG"}, "a.png is not UTF-8"),
    ],
)
def test_a_folder_that_is_not_of_documents(cli, files, message):
    put(files)
    with pytest.raises(CalibrantError, match=message):
        read("d")


def test_a_glob_is_read_in_the_order_of_its_numbers(cli):
    put({"part10.txt": b"ten", "part2.txt": b"two", "part1.txt": b"one", "part[1].txt": b"brackets"})
    assert read("part[0-9]*.txt").outcomes.tolist() == ["one", "two", "ten"]
    assert read("part[1].txt").outcomes.tolist() == ["brackets"]
    with pytest.raises(CalibrantError, match="no file matches"):
        read("other*.txt")


def test_a_name_is_split_off_unless_the_path_exists(cli):
    put({"a.txt": b"plain", "x=a.txt": b"odd", "m.csv": b"word,count\nplain,1\nodd,1\n", "docs/b.txt": b"odd"})
    assert [
        (found.outcomes[0], found.source.name) for found in map(read, ["wiki=a.txt", "x=a.txt", "y=x=a.txt", "z=docs"])
    ] == [
        ("plain", "wiki"),
        ("odd", None),
        ("odd", "y"),
        ("odd", "z"),
    ]
    write_rows("b.jsonl", [{"text": "odd"}])
    found = cli("evaluate", "m.csv", "--data", "wiki=a.txt", "--data", "news=*.jsonl", "--json")
    assert found.json["models"]["m"]["observations"] == 2 and "wiki or news" in found.err
    for data, report in (("wiki=m.md", "m.md"), ("docs", "docs/n.md")):
        put({report: b"odd"})
        assert "also an input" in cli("evaluate", "m.csv", "--data", data, "--report", report, status=2).err
    assert "in the data twice" in cli("evaluate", "m.csv", "--data", "docs", "--data", "b=docs/b.txt", status=2).err
