"""llama.cpp's runtime settings, against llama-perplexity of the same build."""

import subprocess
import sys
from pathlib import Path

import pytest
from worlds import only, sentences

torch, _ = pytest.importorskip("torch"), pytest.importorskip("llama_cpp")

import tiny
from test_gguf import by_llama_cpp, divergence_by_llama_cpp, perplexity_by_llama_cpp

import calibrant as cb

AS_LLAMA_CPP = {"protocol": "llama.cpp", "window": 64}


@pytest.fixture
def wide(tmp_path, monkeypatch, rng):
    """A model whose heads are wide enough for a quantised cache, as the folder `wide` and as `m.gguf`."""
    monkeypatch.chdir(tmp_path)
    network = tiny.llama(hidden_size=64)
    network.save_pretrained("wide"), tiny.tokenizer().save_pretrained("wide")
    tiny.as_gguf("wide", "m.gguf")
    Path("d.txt").write_text("\n\n".join(sentences(rng, 150)))
    return network


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ("cache_type_k=q8_0", "-ctk q8_0"),
        ("cache_type_k=q4_0", "-ctk q4_0"),
        ("cache_type=q4_0", "-ctk q4_0 -ctv q4_0 -fa"),
    ],
)
def test_a_quantised_cache_is_as_far_from_the_plain_one_as_llama_cpp_says(peers, wide, settings, flags):
    by_llama_cpp(peers, "m.gguf", "d.txt", 64, "--kl-divergence-base", "base.kld")
    wanted, _, _ = divergence_by_llama_cpp(peers, "m.gguf", "d.txt", 64, "base.kld", *flags.split())
    found = cb.run(f"m.gguf,{settings}", "d.txt", reference="m.gguf", sketch="all", **AS_LLAMA_CPP)
    assert only(found).reference.kl.mean == pytest.approx(wanted, rel=0.05) and wanted > 1e-4


def test_an_adapter_scores_as_under_llama_cpp(peers, wide):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(wide, config).save_pretrained("adapter")
    converter = peers / "llama-source/convert_lora_to_gguf.py"
    command = [sys.executable, converter, "adapter", "--base", "wide", "--outtype", "f32", "--outfile", "lora.gguf"]
    subprocess.run(command, check=True, capture_output=True)
    found = cb.run({"plain": "m.gguf", "tuned": "m.gguf,lora=lora.gguf"}, "d.txt", **AS_LLAMA_CPP).models
    wanted = perplexity_by_llama_cpp(peers, "m.gguf", "d.txt", 64, "--lora", "lora.gguf")
    assert found["tuned"].perplexity.mean == pytest.approx(wanted, rel=1e-4)
    assert found["plain"].perplexity.mean != pytest.approx(wanted, rel=1e-3)
    assert found["tuned"].size.bytes == Path("m.gguf").stat().st_size + Path("lora.gguf").stat().st_size
    cb.calibrate(cb.gguf.LanguageModel("m.gguf", lora=Path("lora.gguf")), Path("d.txt").read_text().split("\n\n")).save(
        "mended"
    )
    assert cb.load("mended").settings()["lora"] == str(Path("lora.gguf").resolve())


def test_what_llama_cpp_cannot_run_is_refused(cli, wide, tiny_ggufs):
    for source, cause in {
        f"{tiny_ggufs[0]},cache_type=q8_0": "blocks of 32",
        "m.gguf,cache_type_v=q8_0,flash_attention=false": "only under flash attention",
        "m.gguf,cache_type=q3": "choose from",
        "m.gguf,lora=none.gguf": "no adapter",
        "m.gguf,lora=m.gguf": "adapter",
        "hf:wide,cache_type=q8_0": "does not apply",
    }.items():
        assert cause in cli("evaluate", source, "--data", "d.txt", "--protocol", "documents", status=2).err


def test_a_split_model_is_one_source_and_each_part_is_in_its_fingerprint(peers, wide):
    split = [peers / "llama/bin/llama-gguf-split", "--split-max-tensors", "12", "m.gguf", "part"]
    subprocess.run(split, check=True, capture_output=True)
    whole, before = (only(cb.run(source, "d.txt", **AS_LLAMA_CPP)) for source in ("m.gguf", "part*.gguf"))
    assert before.perplexity.mean == pytest.approx(whole.perplexity.mean) and before.size.bits_per_weight == 32
    last = max(Path().glob("part*"))
    last.write_bytes(last.read_bytes()[:-2048] + bytes(2048))
    assert only(cb.run("part*.gguf", "d.txt", **AS_LLAMA_CPP)).settings["weights"] != before.settings["weights"]


def test_max_kl_names_the_smallest_model_that_is_within_it(cli, wide):
    wide.half().save_pretrained("half"), tiny.tokenizer().save_pretrained("half")
    tiny.llama().save_pretrained("other"), tiny.tokenizer().save_pretrained("other")
    sources = "same=hf:wide", "half=hf:half,dtype=float16", "other=hf:other"
    command = "evaluate", *sources, "--reference", "hf:wide", "--data", "d.txt", "--protocol", "documents", "--max-kl"
    found = cli(*command, 0.01, "--json", status=1).json
    sizes = {name: model["size"] for name, model in found["models"].items()}
    assert sizes["half"] == {"bytes": 2 * wide.num_parameters(), "bits_per_weight": 16}
    assert found["gate"]["smallest"] == "half" and sizes["other"]["bytes"] < sizes["half"]["bytes"]
    assert cli(*command, 100).out.startswith("other is the smallest model that is shown to be within --max-kl.")


@pytest.mark.parametrize("pre_tokenizer", ["tekken", "gpt-4o"])
def test_a_long_word_does_not_end_the_process(wide, pre_tokenizer):
    tiny.as_gguf("wide", "long.gguf", pre_tokenizer=pre_tokenizer)
    program = (
        "import calibrant as cb; print(cb.gguf.LanguageModel('long.gguf').backend.encode(['a' * 20000])[0].ends[-1])"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "20000\n"
