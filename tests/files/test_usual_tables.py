"""Scores, counts and data as the usual tools write them. Each gives the clean file's result, or names the cause."""

import json
import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from worlds import only

import calibrant as cb
from calibrant._base.options import ReadOptions
from calibrant._core.columns import CHUNK_ROWS
from calibrant._files.data.reading import Data, read_data
from calibrant._files.tabular.roles import DataUse

COUNTS = {"fox": 6, "owl": 3, "hen": 1}
PHRASES = {"fox": 6, "barn owl": 3, "hen": 1}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(name, text):
    Path(name).write_text(text if isinstance(text, str) else json.dumps(text), encoding="utf-8")
    return name


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def data(name, text, use, **how):
    return Data.concat(read_data([put(name, text)], ReadOptions(**how), use))


def said(result):
    return " ".join(result.warnings)


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("s.csv", ",0\n0,-1.0\n1,-3.0\n", {}),
        ("s.csv", "0\n-1.0\n-3.0\n", {"column": "0"}),
        ("s.csv", '"","word","logprob"\n"1","fox",-1\n"2","owl",-3\n', {}),
        ("s.csv", '"word","logprob"\n"1","fox",-1\n"2","owl",-3\n', {}),
        ("s.txt", '"word" "logprob"\n"1" "red fox" -1\n"2" "say \\"owl\\"" -3\n', {}),
        ("s.txt", "word logprob\n1 fox -1\n2 owl -3\n", {}),
        ("s.tsv", '"word"\t"logprob"\n"1"\t"fox"\t-1\n"2"\t"owl"\t-3\n', {}),
        ("s.json", {"word": {"0": "fox", "1": "owl"}, "logprob": {"1": -3.0, "0": -1.0}}, {}),
        ("s.json", {"0": {"word": "fox", "logprob": -1.0}, "1": {"word": "owl", "logprob": -3.0}}, {}),
        ("s.json", {"columns": ["word", "logprob"], "index": [0, 1], "data": [["fox", -1], ["owl", -3]]}, {}),
        ("s.json", {"schema": {}, "data": [{"index": 0, "logprob": -1}, {"index": 1, "logprob": -3}]}, {}),
        ("s.json", {"name": "nll", "index": [0, 1], "data": [1, 3]}, {}),
        ("s.json", {"0": -1.0, "1": -3.0}, {}),
        ("s.csv", "word,logprob,freq\nfox,-1,900\nowl,-3,100\n", {"weight_column": "none"}),
        ("s.csv", "word,logprob,freq,seen\nfox,-1,9,1\nowl,-3,1,1\n", {"weight_column": "seen"}),
    ],
)
def test_tables_of_scores(name, text, options):
    model = only(cb.run(put(name, text), **options))
    assert (model.losses["log"].raw.mean, model.observations) == (2, 2)


def test_a_decimal_comma_is_not_taken_for_a_row_name():
    with pytest.raises(cb.CalibrantError, match="3 fields, not 2"):
        cb.run(put("s.csv", "id,nll\n1,1,5\n2,2,5\n"))


@pytest.mark.parametrize("blank", ["", "NA", "nan", "None", " "])
def test_a_first_token_without_a_score_is_left_out_and_counted(blank):
    text = f"doc_id,token,logprob\n1,The,{blank}\n1,fox,-1\n1,ran,-2\n2,An,{blank}\n2,owl,-3\n"
    result = cb.run(put("s.csv", text))
    model = only(result)
    assert (model.losses["log"].raw.mean, model.observations, model.documents) == (2, 3, 2)
    assert model.source.left_out == {"first tokens with no score": 2} and "first token" in said(result)


def test_a_list_that_starts_with_null_keeps_its_bytes():
    model = only(cb.run(put("s.jsonl", lines(*[{"logprobs": [None, -1, -3], "nbytes": 4}] * 2))))
    assert model.observations == 4 and model.bits_per_byte.mean == pytest.approx(1 / math.log(2))


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("doc_id,token,logprob\n1,The,\n1,fox,\n1,ran,-2\n", 2),
        ("doc_id,token,logprob\n1,a,-1\n2,b,-1\n1,c,\n2,d,-1\n", 3),
        ("id,logprob\nq1,\nq2,-1\nq3,-2\n", 1),
        ("example_id,logprob\n1,-1\n2,\n3,-1\n", 2),
        ("token,logprob\nThe,\nfox,-1\nAn,\nowl,-1\n", 3),
        ("doc_id,token,logprob\n1,The,\n1,fox,-1\n1,ran,2\n", 3),
    ],
)
def test_any_other_blank_is_an_error_in_its_own_row(text, row):
    with pytest.raises(cb.CalibrantError, match=f"row {row}, column 'logprob'"):
        cb.run(put("s.csv", text))


def test_a_blank_that_starts_a_chunk_but_no_document_is_an_error():
    documents = np.arange(CHUNK_ROWS + 10) // 10
    scores = np.where(np.arange(len(documents)) % 10, -1.0, np.nan)
    pq.write_table(pa.table({"doc": documents, "logprob": scores}), "s.parquet")
    assert only(cb.run("s.parquet")).source.left_out == {"first tokens with no score": documents[-1] + 1}
    scores[CHUNK_ROWS] = np.nan
    pq.write_table(pa.table({"doc": documents, "logprob": scores}), "s.parquet")
    with pytest.raises(cb.CalibrantError, match=f"row {CHUNK_ROWS + 1},"):
        cb.run("s.parquet")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("s.jsonl", lines({"logprob": -1, "bytes": [111, 120]}, {"logprob": -2, "bytes": [33]})),
        ("s.jsonl", lines({"logprob": [-1, -2], "bytes": [[111, 120], [33]]})),
        ("s.csv", 'logprob,bytes\n-1,"[111, 120]"\n-2,[33]\n'),
    ],
)
def test_bytes_given_as_lists_are_counted(name, text):
    assert only(cb.run(put(name, text))).bits_per_byte.mean == pytest.approx(1 / math.log(2))


def test_the_run_says_how_it_read_a_file(cli):
    put("s.csv", "doc;word;surprisal_bits;count\n1;fox;1,5;2\n2;owl;3,5;1\n")
    found = cli("evaluate", "s.csv", "--json", "--report", "r.html", "--report", "r.md")
    assert found.json["models"]["s"]["source"] == {
        "format": "CSV with semicolons",
        "columns": {"scores": "surprisal_bits", "outcomes": "word", "documents": "doc"},
        "unit": "surprisals in bits",
        "weights": "count",
        "left_out": {},
        "data": None,
        "name": None,
    }
    for text in (cli("evaluate", "s.csv").err, Path("r.html").read_text(), Path("r.md").read_text()):
        assert "surprisals in bits; outcomes from word; documents from doc; weighted by count" in text


@pytest.mark.parametrize("use", [DataUse.MODEL, DataUse.TRAINING])
@pytest.mark.parametrize(
    ("name", "text", "right"),
    [
        ("m.txt", "fox 6\nbarn owl 3\nhen 1\n", PHRASES),
        ("m.txt", "word count\nbarn owl 3\nfox 6\nhen 1\n", PHRASES),
        ("m.txt", "fox: 6\nbarn owl: 3\nhen: 1\n", PHRASES),
        (
            "m.txt",
            "".join(f"W{at} {99 - at}\n" for at in range(70)) + "barn owl 3\n",
            {f"W{at}": 99 - at for at in range(70)} | {"barn owl": 3},
        ),
        ("m.txt", "      6 fox\n      3 barn owl\n      1 hen\n", PHRASES),
        ("m.txt", "   6 fox\r\n   3 barn owl\r\n   1 hen\r\n", PHRASES),
        ("m.txt", "      2 \n      6 fox\n", {"": 2, "fox": 6}),
        ("m.txt", "      6 404\n      3 200\n", {"404": 6, "200": 3}),
        ("m.txt", "      1 route 66\n      2 area 51\n", {"route 66": 1, "area 51": 2}),
        ("m.txt", "1 fox 6\n2 barn owl 3\n3 hen 1\n", PHRASES),
        ("m.txt", "1\tfox\t6\n2\tbarn owl\t3\n3\then\t1\n", PHRASES),
        ("m.txt", '"word" "n"\n"1" "fox" 6\n"2" "barn owl" 3\n"3" "hen" 1\n', PHRASES),
        ("m.txt", '"word" "Freq"\n"fox" 6\n"barn owl" 3\n"hen" 1\n', PHRASES),
        ("m.csv", '"","Var1","Freq"\n"1","fox",6\n"2","owl",3\n"3","hen",1\n', COUNTS),
        ("m.txt", '"x"\n"fox" 6\n"barn owl" 3\n"hen" 1\n', PHRASES),
        ("m.txt", '"1" "fox" 6 \n"2" "barn owl" 3 \n"3" "hen" 1 \n', PHRASES),
        ("m.csv", ",0,1\n0,fox,6\n1,owl,3\n2,hen,1\n", COUNTS),
        ("m.csv", ",count,kind\nfox,6,a\nowl,3,b\nhen,1,b\n", COUNTS),
        ("m.json", {"fox": "6", "owl": "3", "hen": "1"}, COUNTS),
        ("m.csv", ",count\nfox,6\nowl,3\nhen,1\n", COUNTS),
        ("m.csv", ",word\nfox,6\nowl,3\nhen,1\n", COUNTS),
        ("m.csv", ",0\nfox,6\nowl,3\nhen,1\n", COUNTS),
        ("m.json", COUNTS, COUNTS),
        ("m.json", {"the": 5, "word": 3, "count": 2}, {"the": 5, "word": 3, "count": 2}),
        ("m.json", {f"w{i}": i + 1 for i in range(2000)}, {f"w{i}": i + 1 for i in range(2000)}),
        ("m.json", list(COUNTS.items()), COUNTS),
        ("m.json", {"count": COUNTS}, COUNTS),
    ],
)
def test_lists_of_counts(name, text, right, use):
    found = data(name, text, use)
    assert dict(zip(found.outcomes, found.weights, strict=True)) == right


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Counter({'fox': 6, 'owl': 3})", "json.dump"),
        ("[('fox', 6), ('owl', 3)]", "json.dump"),
        ("fox 6 0.6\nowl 3 0.3\n", "three columns"),
        ("7 fox 6\n4 owl 3\n", "--weight-column first"),
    ],
)
def test_counts_that_cannot_be_read_are_not_taken_for_text(text, cause):
    with pytest.raises(cb.CalibrantError, match=cause):
        data("m.txt", text, DataUse.TRAINING)


@pytest.mark.parametrize("use", [DataUse.MODEL, DataUse.TRAINING])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.csv", "word,seen,count\nfox,6,1\nbarn owl,3,1\nhen,1,1\n"),
        ("m.txt", "seen word\n6 fox\n3 barn owl\n1 hen\n"),
        ("m.json", {word: {"seen": count} for word, count in PHRASES.items()}),
    ],
)
def test_the_weights_of_data_are_named_by_weight_column_only(name, text, use):
    found = data(name, text, use, weight_column="seen")
    assert dict(zip(found.outcomes, found.weights, strict=True)) == PHRASES
    with pytest.raises(cb.CalibrantError, match="--weight-column"):
        data(name, text, use, column="seen")


def test_column_is_refused_where_there_are_no_scores_to_name(cli):
    put("m.csv", "word,count\nfox,3\nowl,1\n")
    put("d.txt", "fox\nowl\n")
    for command in (("evaluate", "m.csv", "--data", "d.txt"), ("fit", "m.csv", "-o", "model")):
        assert "--weight-column" in cli(*command, "--column", "count", status=2).err


@pytest.mark.parametrize("text", ["fox 6\nbarn owl 3\n", "1 fox 6\n2 owl 3\n", "fox, 6\nowl, 3\n"])
def test_a_language_models_lines_stay_lines(text):
    assert data("d.txt", text, DataUse.PROSE).outcomes.tolist() == text.splitlines()


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ('text\n"red sky\n\nat ""night"""\nfog\n', ['red sky\n\nat "night"', "fog"]),
        ("text\n" + "fog\n" * 70 + '"rain, hail"\n', ["fog"] * 70 + ["rain, hail"]),
        ('text\n"Go," she said\nfog\n', ['"Go," she said', "fog"]),
    ],
)
def test_one_column_of_text(text, right):
    assert data("d.csv", text, DataUse.DRAWS).outcomes.tolist() == right


@pytest.mark.parametrize(("label", "prose"), [("label", "sentence"), ("name", "content"), ("class", "summary")])
def test_a_language_model_takes_the_prose_and_any_other_asks(label, prose):
    text = lines({label: "pos", prose: "a fine film"}, {label: "neg", prose: "a dull film"})
    assert data("d.jsonl", text, DataUse.PROSE).outcomes.tolist() == ["a fine film", "a dull film"]
    with pytest.raises(cb.CalibrantError, match=f"--text-column .*{prose}"):
        data("d.jsonl", text, DataUse.DRAWS)


@pytest.mark.parametrize("row", [{"label": 1, "a": "it is so", "b": "it is not"}, {"label": "pos", "idx": 3}])
def test_a_language_model_asks_where_the_prose_is_unclear(row):
    with pytest.raises(cb.CalibrantError, match="--text-column"):
        data("d.jsonl", lines(row, row), DataUse.PROSE)


def test_flags_for_the_data_do_not_trouble_the_model():
    put("m.csv", "word,count\na fine film,3\npos,1\n")
    put("d.csv", "sentence,label,loss\na fine film,pos,0.3\n")
    with pytest.raises(cb.CalibrantError, match="--weight-column none"):
        cb.run("m.csv", "d.csv", text_column="sentence")
    model = only(cb.run("m.csv", "d.csv", text_column="sentence", weight_column="none"))
    assert model.losses["log"].raw.mean == pytest.approx(-math.log(0.75))
    assert (model.source.weights, model.source.data.weights) == ("count", None)


@pytest.mark.parametrize(
    ("name", "text"), [("d.tsv", "count\tkind\tword\n4\tbird\tbarn owl\n"), ("d.jsonl", '{"score": 0.25, "label": 7}')]
)
def test_a_single_row_is_taken_for_no_other_layout(name, text):
    assert data(name, text, DataUse.DRAWS).outcomes.tolist() in (["barn owl"], ["7"])


@pytest.mark.parametrize("name", ["weight", "freq"])
def test_weights_beside_scores_count_as_draws_only_with_a_flag(name):
    put("s.csv", f"word,logprob,{name}\nfox,-1,9\nowl,-3,1\n")
    with pytest.raises(cb.CalibrantError, match=f"--weight-column {name}.*--weight-column none"):
        cb.run("s.csv")
    means = [cb.run("s.csv", weight_column=flag).models["s"].losses["log"].raw.mean for flag in (name, "none")]
    assert means == pytest.approx([1.2, 2])


def test_a_field_of_the_data_is_no_weight_without_a_word():
    rows = lines({"text": "fox", "weight": 3}, {"text": "owl", "weight": 1})
    with pytest.raises(cb.CalibrantError, match=r"--weight-column weight.*--weight-column none"):
        data("d.jsonl", rows, DataUse.DRAWS)
    assert data("d.jsonl", rows, DataUse.DRAWS, weight_column="weight").counts.tolist() == [3, 1]
    assert data("d.jsonl", rows, DataUse.DRAWS, weight_column="none").weights is None
    assert data("d.jsonl", rows.replace("weight", "loss"), DataUse.PROSE).weights is None


def test_every_file_of_the_data_is_used_once(cli):
    put("m.csv", "word,count\nfox,3\nowl,1\n")
    put("a.txt", "fox\n\nfox\n")
    put("b.txt", "owl\n")
    model = cli("evaluate", "m.csv", "--data", "a.txt", "--data", "b.txt", "--json").json["models"]["m"]
    assert model["observations"] == 3 and model["source"]["data"]["left_out"] == {"blank lines": 1}
    assert "twice" in cli("evaluate", "m.csv", "--data", "a.txt", "--data", "?.txt", status=2).err
