import gzip
import io
import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, strategies as st
from worlds import FIXTURES, assert_same, only

import calibrant as cb
from calibrant._base.options import ReadOptions
from calibrant._files.data.reading import Data, read_data
from calibrant._files.open import streams
from calibrant._files.tabular.roles import DataUse

FORMATS = FIXTURES / "formats"


def figures(run):
    (model,) = run.json["models"].values()
    return {**model, "log": model["losses"]["log"]["raw"]["mean"]}


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def records(name):
    return [json.loads(line) for line in (FORMATS / name).read_text().splitlines()]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("name", "observations", "log", "more", "warning"),
    [
        ("openai_chat.json", 3, 1.0, {}, "own output"),
        ("openai_chat_sentinel.json", 3, np.nan, {"censored": 1}, "censored"),
        ("openai_completions_echo.json", 2, 5.5, {}, "No audit"),
        ("openai_batch.jsonl", 3, 1.5, {"documents": 2, "failed": 2}, "failed"),
        ("vllm_prompt_logprobs.json", 3, 4.0, {}, "No audit"),
        ("llamacpp_completion.json", 2, 1.0, {}, "own output"),
        ("llamacpp_v1_completions.json", 2, 1.0, {}, "own output"),
        ("llamacpp_completion_zero.json", 2, np.inf, {"zero_probability": 1}, "' bread'"),
        ("llamacpp_post_sampling.json", 2, 0.346574, {}, "sampler"),
        ("lm_eval_loglikelihood.jsonl", 3, 6.643886, {}, "whole sequence"),
        ("lm_eval_rolling.jsonl", 3, 56.414668, {}, "whole sequence"),
        ("lm_eval_multiple_choice.jsonl", 3, 8.426211, {}, "--renormalise"),
        ("kenlm_query.txt", 8, 1.464075, {"documents": 3}, "1.245266"),
    ],
)
def test_each_format(cli, name, observations, log, more, warning):
    run = cli("evaluate", FORMATS / name, "--json")
    found = figures(run)
    assert (found["observations"], float(found["log"] or "nan")) == (
        observations,
        pytest.approx(log, abs=1e-6, nan_ok=True),
    )
    assert more.items() <= found.items() and warning in run.err
    wrapped = gzip.compress(b"\xef\xbb\xbf" + (FORMATS / name).read_bytes().replace(b"\n", b"\r\n"))
    assert figures(cli("evaluate", write("copy.gz", wrapped), "--json"))["log"] == found["log"]


def test_lm_eval_bytes_choices_and_older_layouts(cli):
    assert figures(cli("evaluate", FORMATS / "lm_eval_rolling.jsonl", "--json"))["bits_per_byte"][
        "mean"
    ] == pytest.approx(1.8498, abs=1e-4)
    rows = records("lm_eval_multiple_choice.jsonl")
    old = [
        {
            "doc_id": row["doc_id"],
            "target": row["doc"]["choices"][row["doc"]["gold"]],
            "arguments": [list(item.values()) for item in row["arguments"].values()],
            "filtered_resps": [[float(value), False] for value, _ in row["filtered_resps"]],
        }
        for row in rows
    ]
    doubled = [{**row, "acc_mutual_info": 1, "filtered_resps": row["filtered_resps"] * 2} for row in rows]
    for content in (
        lines(rows),
        json.dumps(old, indent=2),
        json.dumps(old),
        lines(doubled),
        lines(rows + [{**row, "filter": "other"} for row in rows]),
    ):
        found = figures(cli("evaluate", write("samples.jsonl", content), "--renormalise", "--json"))
        assert (found["log"], found["observations"]) == (pytest.approx(0.400164, abs=1e-6), 3) and found["calibration"]
    generated = [
        {
            **rows[0],
            "filtered_resps": ["-3"],
            "arguments": {"gen_args_0": {"arg_0": "2 - 5 =", "arg_1": {"until": ["\n"]}}},
        }
    ]
    assert "generated text" in cli("evaluate", write("text.jsonl", lines(generated)), status=2).err


def test_runs_are_paired_by_id_and_checked_by_hash(cli):
    rows = records("lm_eval_loglikelihood.jsonl")
    pair = cli("evaluate", write("a.jsonl", lines(rows)), write("b.jsonl", lines(rows[::-1])), "--json").json[
        "comparisons"
    ][0]
    assert pair["difference"] == {"mean": 0, "low": 0, "high": 0}
    rows[1]["doc_hash"] = "other"
    assert "document '1'" in cli("evaluate", "a.jsonl", write("b.jsonl", lines(rows)), status=2).err


def test_a_request_that_failed_in_one_run_is_left_out_of_both(cli):
    rows = records("openai_batch.jsonl")
    run = cli(
        "evaluate",
        write("a.jsonl", lines(rows[::2])),
        write("b.jsonl", lines([{**rows[0], "response": None}, rows[2]])),
        "--json",
    )
    assert [model["observations"] for model in run.json["models"].values()] == [2, 2]
    assert "failed in another run" in run.err and run.json["comparisons"][0]["winner"] is None


def test_vllm_without_token_ids(cli):
    body = json.loads((FORMATS / "vllm_prompt_logprobs.json").read_text())
    choice = body["choices"][0]
    del choice["prompt_token_ids"]
    assert figures(cli("evaluate", write("a.json", json.dumps(body, sort_keys=True)), "--json"))["log"] == 4
    choice["prompt_logprobs"][2] = {"40": {"logprob": -9999.0, "rank": 2}, "12": {"logprob": -0.1, "rank": 1}}
    assert figures(cli("evaluate", write("a.json", json.dumps(body)), "--json"))["zero_probability"] == 1
    assert "return_token_ids" in cli("evaluate", write("a.json", json.dumps(body, sort_keys=True)), status=2).err


CLEAN = "doc_id,token,logprob\na,null,-1.5\na,007,-0.25\nb,NA,-3.125\nc,true,-2\n"


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (CLEAN.replace(",", ";").replace(".", ","), ()),
        (CLEAN.replace(",", "\t"), ()),
        (CLEAN.replace(",", " "), ()),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), ()),
        (CLEAN.replace("\n", "\r"), ()),
        (CLEAN.replace("doc_id,token,logprob", " Doc ID , Token , Log Prob "), ()),
        (CLEAN.replace("\n", "\n\n,,\n  \n"), ()),
        ("Log prob, run 3\nExported 2026\n\n" + CLEAN, ()),
        (CLEAN.replace("logprob", "nll").replace("-", ""), ()),
        (CLEAN.replace("logprob", "score").replace("-", ""), ("--column", "score", "--values", "nll")),
        (CLEAN + "Total,,-6.875\n", ("--total-row", "drop")),
        (CLEAN.encode("utf-16"), ("--encoding", "utf-16")),
        (
            lines(
                [
                    {"id": "a", "logprobs": [-1.5, -0.25]},
                    {"id": "b", "logprobs": [-3.125]},
                    {"id": "c", "logprobs": [-2]},
                ]
            ),
            (),
        ),
        (
            lines(
                {"doc": doc, "logprob": value} for doc, value in zip("aabc", (-1.5, "-0.25", -3.125, -2), strict=True)
            ),
            (),
        ),
    ],
)
def test_files_as_people_save_them(cli, content, flags):
    wanted = cli("evaluate", write("scores.csv", CLEAN), "--json").json
    assert_same(cli("evaluate", write("scores.csv", content), *flags, "--json").json, wanted)


def test_log_bases_probabilities_globs_and_standard_input(cli, monkeypatch):
    for content, flags in (("log10prob\n-1\n-3\n", ()), ("-1\n-3\n", ("--log-base", "10")), ("prob\n10%\n0.001\n", ())):
        assert figures(cli("evaluate", write("it's [a].csv", content), *flags, "--json"))["log"] == pytest.approx(
            np.log(100)
        )
    pq.write_table(pa.table({"log_prob": np.float32([-1, -2])}), "part1.dat")
    np.save("part2.npy", [-6.0])
    assert figures(cli("evaluate", "part*", "--json"))["log"] == 3
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode())))
    assert list(cli("evaluate", "-", "--json").json["models"]) == ["stdin"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("word", ["fox", "café"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("d.txt", "{}\n"), ("d.csv", "word,count\n{},1\n"), ("d.jsonl", '"{}"\n'), ("folder/d.txt", "{}")],
)
def test_text_is_utf8_unless_an_encoding_is_named(cli, name, text, word, encoding):
    Path("folder").mkdir()
    write(name, text.format(word).encode(encoding))
    given = [name.partition("/")[0]]
    assert Data.concat(read_data(given, ReadOptions(encoding=encoding), DataUse.DRAWS)).outcomes.tolist() == [word]
    if (word, encoding) != ("fox", "cp1252"):  # That one is valid UTF-8.
        with pytest.raises(cb.CalibrantError, match="--encoding"):
            Data.concat(read_data(given, ReadOptions(), DataUse.DRAWS))


@pytest.mark.parametrize("encoding", [None, "utf-8"])
def test_a_byte_order_mark_is_no_part_of_an_outcome(cli, encoding):
    joined = write("d.txt", "fox\n".encode("utf-8-sig") + "owl\n".encode("utf-8-sig"))
    data = Data.concat(read_data([joined], ReadOptions(encoding=encoding), DataUse.DRAWS))
    assert data.outcomes.tolist() == ["fox", "owl"]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_logits_in_numpy_files(cli, rng, save):
    logits, targets = np.asfortranarray(rng.normal(size=(30, 9, 11)).astype(np.float32)), rng.integers(11, size=(30, 9))
    wanted = cb.evaluate({"run": cb.from_logits(logits, targets, documents=range(30))}).to_dict()
    save("run.npz", targets=targets, logits=logits)
    assert_same(cli("evaluate", "run.npz", "--json").json, wanted)
    np.save("run.npy", logits)
    np.save("targets.npy", targets)
    assert_same(cli("evaluate", "run.npy", "--targets", "targets.npy", "--json").json, wanted)


@pytest.mark.parametrize(
    "content",
    [
        "word,count\nnull,1200\nNA,30\n007,4\ntrue,1\n",
        "null 1200\nNA 30\n007 4\ntrue 1\n",
        "   1200 null\n     30 NA\n      4 007\n      1 true\n",
        "Word count\n\nWord;Count\nnull;1 200\nNA;30\n007;4\ntrue;1\n",
        "word\tfrequency\nnull\t1000\nNA\t30\n007\t4\ntrue\t1\nnull\t200",
        '"word","count"\n"null","1,200.0"\n"NA","30"\n"007","4"\n"true","1"\n',
    ],
)
def test_tables_of_outcomes(content, tmp_path):
    data = Data.concat(read_data([write(str(tmp_path / "words.txt"), content)], ReadOptions(), DataUse.DRAWS))
    assert dict(zip(data.outcomes, data.weights, strict=True)) == {"null": 1200, "NA": 30, "007": 4, "true": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("word,count\nthe,5.627\nof,12\n", "--decimal"),
        ("word,count\nthe,5\nof,12\nTotal,17\n", "--total-row"),
        ("word,count\nthe,5\nof,\n", "row 2, column 'count'"),
        ("word,count\nthe,2.5\n", "--values prob"),
        ("word,count\na,b,5\n", "3 fields"),
        ("word,count\ncafé,5\n".encode("cp1252"), "--encoding"),
        ("word,count,prob\nthe,5,1\n", "--weight-column"),
        ("word,count\n", "no rows"),
        ("\n\n", "empty"),
    ],
)
def test_ambiguous_or_bad_data(cli, content, message):
    error = cli(
        "evaluate", write("model.csv", "word,count\nthe,1\n"), "--data", write("data.csv", content), status=2
    ).err
    assert message in error and "data.csv" in error and error.count("\n") == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1.5\n2.5\n", "--values"),
        ("logprob\n-1\nnan\n", "row 2"),
        ("logprob\n-1\n0.5\n", "positive"),
        ("logprob\n-0.5\n-9999\n", "server's mark"),
        ("a,b\n1,2\n", "--column"),
        ("", "empty"),
        ('{"logprob": -1}\n{"logprob"', "line 2"),
        pytest.param('{"a":' * 100_000, "nested", id="nested"),
        (gzip.compress(b"logprob\n-1\n" * 99, mtime=0)[:-9], "damaged"),
    ],
)
def test_ambiguous_or_bad_scores(cli, content, message):
    assert message in cli("evaluate", write("scores.txt", content), status=2).err


def test_an_empty_outcome_is_pointed_out(cli):
    assert "empty outcome" in cli("fit", write("words.txt", "word,count\n,3\nend,4\n"), "-o", "model").err


@pytest.mark.parametrize("size", ["4", "4.0", '"4"'])
def test_a_rows_bytes_count_once_for_its_list_of_scores(cli, size):
    found = figures(cli("evaluate", write("s.jsonl", f'{{"logprobs": [-1, -3], "nbytes": {size}}}'), "--json"))
    assert found["bits_per_byte"]["mean"] == pytest.approx(1 / np.log(2))


def test_a_file_of_empty_lists(cli):
    assert "no scores" in cli("evaluate", write("s.jsonl", '{"logprobs": []}'), status=2).err


def test_rows_of_one_example_are_one_document(cli):
    assert figures(cli("evaluate", write("s.csv", "example_id,logprob\n1,-1\n1,-2\n2,-3"), "--json"))["documents"] == 2


def test_masks_and_probabilities_in_numpy_files(cli):
    rows, targets = np.tile([0.25, 0.75], (3, 1)), np.array([1, 1, 0], np.uint8)
    np.savez("padded.npz", logits=np.log(rows), labels=targets, attention_mask=[1, 1, 0], extra=[0])
    run = cli("evaluate", "padded.npz", "--json")
    assert figures(run)["log"] == pytest.approx(-np.log(0.75)) and "not used: 'extra'" in run.err
    np.savez("scores.npz", out=rows, y=targets)
    assert figures(cli("evaluate", "scores.npz", "--column", "out", "--json"))["log"] == pytest.approx(
        -np.log(9 / 64) / 3
    )


def test_quotation_marks_as_tokens_swallow_no_rows(cli):
    text = 'token,logprob\nHe,-1\n",-9\nhi,-9\n",-1\n"ok",-1\n'
    assert figures(cli("evaluate", write("s.tsv", text.replace(",", "\t")), "--json"))["log"] == pytest.approx(4.2)
    assert "looks like rows" in cli("evaluate", write("s.csv", text), status=2).err
    proper = 'token,logprob\n"""",-1\n",\n",-2\n"a\nb",-3\n'
    assert figures(cli("evaluate", write("s.csv", proper), "--json"))["log"] == 2


def test_limits_and_pickles(cli, monkeypatch):
    np.save("objects.npy", np.array([{}], object))
    assert "could run code" in cli("evaluate", "objects.npy", status=2).err
    with zipfile.ZipFile("huge.npz", "w", zipfile.ZIP_DEFLATED) as archive, archive.open("logits.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)})
    assert "declares an array" in cli("evaluate", "huge.npz", status=2).err
    monkeypatch.setattr(streams, "MAX_LINE", 1000)
    assert "past the limit" in cli("evaluate", write("long.jsonl", "x" * 2000), status=2).err


@given(
    st.sampled_from([CLEAN.encode(), *(path.read_bytes() for path in sorted(FORMATS.iterdir()))]),
    st.integers(0, 10**6),
    st.binary(max_size=6),
)
def test_damage_gives_a_result_or_a_message(tmp_path_factory, content, at, junk):
    at %= len(content)
    path = write(str(tmp_path_factory.getbasetemp() / "scores"), content[:at] + junk + content[at + 3 :])
    try:
        assert only(cb.run(path)).observations > 0
    except cb.CalibrantError as error:
        assert str(error).startswith(path) or "batches" in str(error)
        assert "; " in str(error), "The message gives no cure."
