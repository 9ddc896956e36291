"""Each sample in fixtures/servers is made up, and streams two requests: one scored -1 and -2, and one scored -3."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st
from worlds import FIXTURES

import calibrant as cb
from calibrant._base.options import ReadOptions
from calibrant._core.scores import Scores
from calibrant._files.scores import batch_builder
from calibrant._files.scores.reader import read_scores
from calibrant._files.scores.servers import chunks

STREAMS = sorted(path.stem for path in (FIXTURES / "servers").iterdir())
ERROR = {"error": {"message": "out of memory"}}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sample(name):
    return [json.loads(line) for line in (FIXTURES / "servers" / f"{name}.jsonl").read_text().splitlines()]


def lines(records, form="{}\n"):
    return "".join(form.format(json.dumps(record)) for record in records)


def read(content, name="r.jsonl", **how):
    Path(name).write_bytes((content if isinstance(content, str) else lines(content)).encode())
    return Scores.concat(read_scores(name, ReadOptions(**how)))


def documents(batch):
    found = {}
    for label, value in zip(batch.columns.documents, batch.columns.logprob, strict=True):
        found.setdefault(label, []).append(value)
    return found


def notes(batch):
    return " ".join(batch.origin.notes)


def token(text, logprob):
    return {"token": text, "logprob": logprob, "bytes": list(text.encode())}


def chunk(request, value=None, index=0, finish=None, **more):
    logprobs = None if value is None else {"content": [token("x", value)]}
    return {
        "id": request,
        "choices": [{"index": index, "delta": {}, "logprobs": logprobs, "finish_reason": finish, **more}],
    }


def over_lines(record):
    return "".join(f"data: {line}\n" for line in json.dumps(record, indent=1).splitlines()) + "\n"


WRAPPINGS = {
    "lines": lines,
    "lines with an end": lambda records: lines(records) + "[DONE]\n",
    "array": lambda records: json.dumps(records, indent=1),
    "events": lambda records: lines(records, "data: {}\n\n") + "data: [DONE]\n\n",
    "tight events": lambda records: lines(records, "data:{}\n"),
    "full events": lambda records: (
        "\ufeff: hello\r\n\r\n" + lines(records, "id: 1\r\nevent: message\r\ndata: {}\r\n\r\n")
    ),
    "long events": lambda records: "".join(map(over_lines, records)),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize("name", STREAMS)
def test_the_chunks_of_a_request_are_one_document(name, wrapping):
    for file in ("r.txt", "r.json"):
        batch = read(WRAPPINGS[wrapping](sample(name)), file)
        assert documents(batch) == {"0": [-1, -2], "1": [-3]}
        assert (batch.origin.failed, batch.origin.notes, batch.origin.generated) == (0, (), True)
        assert "stream" in batch.origin.source.format and not batch.origin.source.left_out


def through_first_token(name):
    records = sample(name)
    return records[: 2 if name in ("chat", "responses") else 1]


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_that_is_cut_off_keeps_its_tokens_with_a_warning(name):
    batch = read(lines(sample(name) + through_first_token(name), "data: {}\n\n"))
    assert list(documents(batch).values()) == [[-1, -2], [-3], [-1]]
    assert "1 stream(s) in r.jsonl are cut off" in notes(batch) and not batch.origin.failed


@pytest.mark.parametrize("error", [f"data: {json.dumps(ERROR)}", "event: error\ndata: gone", 'error: {"code": 500}'])
@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_that_ends_in_an_error_has_failed_once(name, error):
    batch = read(lines(sample(name) + through_first_token(name), "data: {}\n\n") + error + "\n\n")
    assert documents(batch) == {"0": [-1, -2], "1": [-3]}
    assert (batch.origin.failed, batch.origin.notes) == (1, ())


@pytest.mark.parametrize("name", STREAMS)
def test_a_refused_request_keeps_its_place(name):
    batch = read(lines([ERROR]) + lines(sample(name), "data: {}\n\n"))
    assert (documents(batch), batch.origin.failed) == ({"1": [-1, -2], "2": [-3]}, 1)


def test_interleaved_requests_and_choices_with_another_request_s_error():
    records = [chunk("a", -1), chunk("b", -4), ERROR, chunk("a", -2, finish="stop"), chunk("b", -5, finish="stop")]
    batch = read([*records, chunk("a", -3, index=1), chunk("a", index=1, finish="stop")])
    assert (documents(batch), batch.origin.failed) == ({"0": [-1, -2, -3], "1": [-4, -5]}, 1)


def test_the_last_chunk_tells_whose_mark_it_is():
    assert read([chunk("a", -9999), chunk("a", finish="stop", stop_reason=None)]).columns.logprob[0] == -float("inf")
    assert str(read([chunk("a", -9999), chunk("a", finish="stop")]).columns.logprob[0]) == "nan"


@pytest.mark.parametrize("name", ["llamacpp", "ollama_chat"])
def test_interleaved_streams_without_ids_are_refused(name):
    one = sample(name)[:3]
    with pytest.raises(cb.CalibrantError, match=r"line \d: .* file of its own"):
        read([record for record in one for _ in range(2)])


def test_a_long_file_comes_in_batches_whose_counts_add_up(monkeypatch):
    monkeypatch.setattr(chunks, "FLUSH_TOKENS", 10)
    monkeypatch.setattr(batch_builder, "CHUNK_ROWS", 8)
    records = [chunk("cut", -1)]
    for request in range(40):
        records += [chunk(str(request), -1), chunk(str(request), -2, finish="stop") | {"timings": {"predicted_n": 4}}]
    Path("r.jsonl").write_text(lines([*records, ERROR]))
    batches = list(read_scores("r.jsonl", ReadOptions()))
    whole = Scores.concat(batches)
    assert max(map(len, batches)) < 12 and (len(whole), len(documents(whole)), whole.origin.failed) == (121, 41, 1)
    assert np.isnan(whole.logprob).sum() == 40 and "40 generated" in notes(whole)
    Path("r.jsonl").write_text(lines(records) + "broken\n")
    assert len(next(read_scores("r.jsonl", ReadOptions()))) == 9


def test_responses_whose_final_object_has_no_tokens_or_other_ids():
    records = sample("responses")
    for record in records:
        for item in record.get("response", {}).get("output", ()):
            item.update(id="other", content=[])
    assert list(documents(read(records)).values()) == [[-1, -2], [-3]]


def test_interleaved_responses_and_whole_ones_in_a_batch():
    records = sample("responses")
    assert list(documents(read([records[i] for i in (0, 5, 1, 6, 2, 3, 7, 4, 8)])).values()) == [[-1, -2], [-3]]
    bodies = [records[4]["response"], records[8]["response"] | {"status": "failed"}]
    batch = read(
        {"custom_id": f"q{i}", "response": {"status_code": 200, "body": body}} for i, body in enumerate(bodies)
    )
    assert (documents(batch), batch.origin.failed) == ({"q0": [-1, -2]}, 1)
    assert batch.origin.source.columns == {"scores": "output.content.logprobs", "documents": "custom_id"}


def scored_prompt(word):
    return {"prompt_logprobs": [None, {"7": {"logprob": -len(word), "rank": 1, "decoded_token": word}}]}


def echoed(word, *generated):
    words = ["A", word, *generated]
    return {"logprobs": {"tokens": words, "token_logprobs": [None, *(-len(word) for word in words[1:])]}}


def completion(choices, **usage):
    numbered = [{"index": index, "finish_reason": "length", **choice} for index, choice in enumerate(choices)]
    return {"id": "c", "object": "text_completion", "choices": numbered, "usage": usage or None}


@pytest.mark.parametrize("layout", [scored_prompt, echoed])
@pytest.mark.parametrize(
    ("words", "usage", "kept"),
    [
        ("ox ox owl owl", {}, [-2, -3]),
        ("ox ox ox", {}, [-2]),
        ("ox owl ox", {}, [-2, -3, -2]),
        ("ox ox owl", {"prompt_tokens": 6}, [-2, -2, -3]),
        ("ox ox ox ox", {"prompt_tokens": 4}, [-2, -2]),
        ("ox owl", {"prompt_tokens": 2}, [-2, -3]),
    ],
)
def test_each_prompt_counts_once_as_its_own_document(layout, words, usage, kept):
    batch = read([completion(map(layout, words.split()), **usage)])
    assert list(documents(batch).values()) == [[value] for value in kept]
    assert not batch.origin.generated and not batch.origin.notes
    left_out = batch.origin.source.left_out
    assert (left_out["first tokens"], left_out.get("repeated prompts", 0)) == (
        len(kept),
        len(words.split()) - len(kept),
    )


def test_samples_that_follow_an_echoed_prompt():
    choices = [echoed("ox", "a"), echoed("ox", "ran"), echoed("owl", "a"), echoed("owl", "flew")]
    batch = read([completion(choices, prompt_tokens=4, completion_tokens=4)])
    assert documents(batch) == {"0.0": [-2], "0.1": [-3]} and batch.origin.source.left_out["generated tokens"] == 4
    with pytest.raises(cb.CalibrantError, match="--max-tokens"):
        read([completion(choices)])
    assert documents(read([completion(choices)], max_tokens=1)) == documents(batch)
    assert len(documents(read([completion(choices)], max_tokens=0))) == 4
    choices[0]["finish_reason"] = "stop"
    with pytest.raises(cb.CalibrantError, match="max_tokens=0"):
        read([completion(choices, prompt_tokens=4, completion_tokens=4)])


def test_placeholders_of_drafted_tokens_are_censored(cli):
    first = token("a", -1.5) | {"top_logprobs": [token("a", -1.5)]}
    read([{"completion_probabilities": [first, *[token("a", 0.0) | {"top_logprobs": []}] * 3]}] * 8)
    (model,) = cli("evaluate", "r.jsonl", "--loss", "log", "--loss", "linear", "--json").json["models"].values()
    log, linear = (model["losses"][name]["raw"] for name in ("log", "linear"))
    assert (model["censored"], log["mean"], log["high"]) == (24, None, "inf") and 0 < log["low"] <= 1.5 / 4
    assert linear["mean"] is None and -1 < linear["low"] < linear["high"] < 0
    assert "The perplexity of r is at least 1." in cli("evaluate", "r.jsonl").out


def prompt_of(tokens, values):
    logprobs = {"tokens": tokens, "token_logprobs": [None, *values]}
    return completion([{"logprobs": logprobs}], prompt_tokens=len(tokens), completion_tokens=0)


def test_two_tokenizers_are_compared_over_the_text_that_both_scored(cli):
    read([prompt_of(["<s>", "Low", " e", "bb", f" {at}"], [-9, -1, -1, -2]) for at in range(8)], "a.jsonl")
    read([prompt_of(["Lo", "w", " ebb", "bytes:\\x20", str(at)], [-7, -3, -2, -1]) for at in range(8)], "b.jsonl")
    found = cli("evaluate", "a.jsonl", "b.jsonl", "--json").json
    bits = [model["bits_per_byte"]["mean"] for model in found["models"].values()]
    assert bits == pytest.approx(np.array([4, 6]) / len(" ebb 0") / np.log(2))
    assert (found["comparisons"][0]["loss"], found["comparisons"][0]["winner"]) == ("bits-per-byte", "a")
    read([prompt_of(["Lo", "w", " tide", f" {at}"], [-7, -3, -2]) for at in range(8)], "b.jsonl")
    assert "not over the same data" in cli("evaluate", "a.jsonl", "b.jsonl", status=2).err


@pytest.mark.parametrize("source", ["b-output.jsonl", "b-*.jsonl"])
def test_a_batch_whose_failures_are_in_a_second_file(cli, source):
    def answers(numbers, value):
        bodies = (prompt_of(["A", " fox"], [value - at]) for at in numbers)
        return [{"custom_id": f"q{at}", "response": {"body": body}} for at, body in zip(numbers, bodies, strict=True)]

    read(answers(range(10), -1), "a.jsonl"), read(answers(range(8), -2), "b-output.jsonl")
    read([{"custom_id": f"q{at}", "response": None, "error": {"code": "x"}} for at in (8, 9)], "b-errors.jsonl")
    a, b = cli("evaluate", "a.jsonl", source, "--json").json["models"].values()
    assert [(model["losses"]["log"]["raw"]["mean"], model["failed"]) for model in (a, b)] == [(4.5, 0), (5.5, 2)]
    assert "fail" in cli("evaluate", "a.jsonl", source, "--require-no-worse", 5, status=2).err


@pytest.mark.parametrize(
    ("record", "server"),
    [({"candidates": [{}], "usageMetadata": {}}, "Gemini"), ({"generated_text": "", "details": {}}, "TGI")],
)
def test_a_server_that_is_not_read_is_named(record, server):
    with pytest.raises(cb.CalibrantError, match=server):
        read([record])


def test_streamed_echoes_of_several_prompts():
    whole = completion(map(echoed, ["ox", "ox", "owl", "owl"]))
    records = [whole | {"choices": [choice]} for choice in reversed(whole["choices"])]
    with pytest.raises(cb.CalibrantError, match="--max-tokens"):
        read(records)
    assert documents(read(records, max_tokens=0)) == {"0.0": [-2], "0.1": [-3]}
    batch = read([*records, whole | {"choices": [], "usage": {"prompt_tokens": 4, "completion_tokens": 4}}])
    assert documents(batch) == {"0.0": [-2], "0.1": [-3]} and not batch.origin.notes


DUCK = [token("ok", -0.25), token(" \U0001f986", -0.75)]
CHOICE = {"message": {}, "logprobs": {"content": DUCK}, "finish_reason": "length"}


@pytest.mark.parametrize(
    ("record", "missing"),
    [
        ({"tokens_predicted": 4, "completion_probabilities": DUCK}, 2),
        ({"choices": [CHOICE], "usage": {"completion_tokens": 4}}, 2),
        ({"choices": [CHOICE, CHOICE], "usage": {"completion_tokens": 4}, "timings": {}}, 2),
        ({"choices": [CHOICE], "usage": {"completion_tokens": 4, "completion_tokens_details": {}}}, 0),
        ({"response": "", "done": True, "done_reason": "length", "eval_count": 3, "logprobs": DUCK}, 1),
    ],
)
def test_tokens_that_the_server_skipped_are_counted(record, missing):
    batch = read([record])
    assert np.isnan(batch.logprob).sum() == missing
    assert ("censored" in notes(batch)) == bool(missing)


def sglang(request, prompt, output=(), finish="length", **more):
    about = {
        "id": request,
        "finish_reason": finish and {"type": finish},
        "input_token_logprobs": [[value, index, None] for index, value in enumerate([None, *prompt])],
        "output_token_logprobs": [[value, 5, None] for value in output],
    }
    return {"text": "", "meta_info": about | more}


def test_sglang_s_prompts_are_held_out_and_may_come_as_lists(cli):
    batch = [sglang("a", [-1, -3], [-9]), sglang("b", [-2], [-9]), sglang("c", [-5], finish="abort")]
    for content in (json.dumps(batch), lines(batch), lines([batch[:2], batch[2:]])):
        found = read(content)
        assert (documents(found), found.origin.failed) == ({"0": [-1, -3], "1": [-2]}, 1)
        assert not found.origin.generated
    (model,) = cli("evaluate", "r.jsonl", "--json").json["models"].values()
    assert model["source"]["left_out"] == {"first tokens": 2, "generated tokens": 2, "failed requests": 1}
    assert documents(read([sglang("a", [-1]), sglang("b", [-1])])) == {"0": [-1, -1]}
    with pytest.raises(cb.CalibrantError, match="null after the first token"):
        read([sglang("a", [-1, None])])


def test_sglang_s_streams_may_be_incremental_and_out_of_order():
    steps = [sglang("a", [], [-1], None, completion_tokens=1), sglang("a", [], [-1], completion_tokens=2)]
    assert documents(read(steps)) == {"0": [-1, -1]}
    steps = [
        sglang(name, [-index - 1], finish=end) | {"index": index}
        for end in (None, "stop")
        for index, name in ((1, "b"), (0, "a"))
    ]
    assert documents(read(steps)) == {"0": [-1], "1": [-2]}


def test_a_broken_event_is_named():
    with pytest.raises(cb.CalibrantError, match="line 3 is not JSON"):
        read(lines(sample("chat")[:1], "data: {}\n\n") + 'data: {"id": "a", "cho')


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


ODD = [None, True, 0, -1, 1.5, 1e400, 10**30, "", "x", "[0, 1]", [], [None], [[]], {}, {"a": 1}]
WHOLE = [completion(map(scored_prompt, "aab"), prompt_tokens=6), completion([echoed("ox", "a")] * 2, prompt_tokens=2)]
HARNESS = [json.loads(line) for line in (FIXTURES / "formats/lm_eval_multiple_choice.jsonl").read_text().splitlines()]


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([*map(sample, STREAMS), WHOLE, HARNESS]), st.sampled_from(sorted(WRAPPINGS)), st.data())
def test_a_damaged_file_gives_scores_or_one_error(records, wrapping, data):
    records = copy.deepcopy(records)
    for _ in range(data.draw(st.integers(1, 2))):
        found = list(places(records))
        holder, key = found[data.draw(st.integers(0, len(found) - 1))]
        if data.draw(st.booleans()):
            holder[key] = copy.deepcopy(data.draw(st.sampled_from(ODD)))
        elif len(found) > 1:
            del holder[key]
    try:
        batch = read(WRAPPINGS[wrapping](records))
    except cb.CalibrantError as error:
        assert str(error).startswith("r.jsonl")
    else:
        assert len(batch) and not (batch.columns.logprob > 0).any()


def test_the_manual_warns_of_the_fault_that_no_reader_can_see():
    manual = (FIXTURES.parents[1] / "docs/formats.md").read_text("utf-8")
    assert "Do not score text with llama-cpp-python's `echo`" in manual
