"""Long work with language models."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
from worlds import assert_same, sentences, write_rows

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import tiny


def test_a_killed_run_resumes_and_refuses_anything_else(cli, tiny_models, rng):
    Path("text.txt").write_text("\n".join(sentences(rng, 6000)))
    model, rest = f"hf:{tiny_models[0]}", ["--data", "text.txt", "-o", "out.parquet"]
    with subprocess.Popen([sys.executable, "-m", "calibrant", "score", model, *rest]) as process:
        while process.poll() is None and not Path("out.parquet.parts/shard-000001.parquet").exists():
            time.sleep(0.01)
        process.kill()
    assert not Path("out.parquet").exists()
    assert "weights was" in cli("score", f"hf:{tiny_models[1]}", *rest, status=2).err
    assert "stride was" in cli("score", model, *rest, "--stride", 3, status=2).err
    Path("other.txt").write_text("other")
    assert "data was" in cli("score", model, *rest, "--data", "other.txt", status=2).err
    assert "finished shard" in cli("score", model, *rest).err and not Path("out.parquet.parts").exists()
    assert_same(
        cli("evaluate", "m=out.parquet", "--json").json,
        cli("evaluate", f"m={model}", "--data", "text.txt", "--json").json,
    )


def test_until_settled_and_non_local_losses(cli, tiny_models, rng, monkeypatch):
    monkeypatch.setattr("calibrant._text.model.SHARD_CHARACTERS", 2000)
    Path("text.txt").write_text("\n".join(sentences(rng, 500)))
    found = cli(
        "evaluate",
        f"a=hf:{tiny_models[0]}",
        f"b=hf:{tiny_models[1]}",
        "--data",
        "text.txt",
        "--until-settled",
        "--loss",
        "log",
        "--loss",
        "quadratic",
        "--json",
    ).json
    assert [pair["winner"] for pair in found["comparisons"]] == ["a", "a"]
    assert found["settings"]["stopping"]["rows_scored"] == found["models"]["a"]["documents"] < 100


@pytest.mark.slow
def test_a_fine_tune_on_chat_gives_one_result_on_workers_and_after_a_kill(cli, chat_models, rng):
    peft, _ = pytest.importorskip("peft"), pytest.importorskip("distributed")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(chat_models[0]), config).save_pretrained(
        "lora"
    )
    write_rows("chat.jsonl", tiny.conversations(rng, 700))
    command = ["evaluate", f"base=hf:{chat_models[0]}", "tuned=hf:lora", "--data", "chat.jsonl", "--json"]
    wanted = cli(*command).json
    assert_same(cli(*command, "--workers", 2).json, wanted)
    with subprocess.Popen([sys.executable, "-m", "calibrant", *command, "--checkpoint", "kept"]) as process:
        while process.poll() is None and not Path("kept/1/shard-000001.parquet").exists():
            time.sleep(0.01)
        process.kill()
    assert len(list(Path("kept/1").glob("shard*"))) < len(list(Path("kept/0").glob("shard*")))
    assert "score was" in cli(*command, "--checkpoint", "kept", "--score", "all", status=2).err
    again = cli(*command, "--checkpoint", "kept").json
    assert_same(again, wanted)
    assert again["warnings"] == wanted["warnings"]


@pytest.mark.slow
def test_gguf_files_and_a_protocol_on_workers(cli, tiny_ggufs, rng):
    pytest.importorskip("distributed")
    Path("text.txt").write_text("\n".join(sentences(rng, 1500)))
    command = ["evaluate", *tiny_ggufs, "--data", "text.txt", "--protocol", "llama.cpp", "--json"]
    assert_same(cli(*command, "--workers", 2).json, cli(*command).json)
