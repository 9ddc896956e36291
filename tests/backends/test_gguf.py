import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from worlds import backend, columns, only, sentences, write_rows

from calibrant._base.options import ModelOptions

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import tiny

import calibrant as cb
from calibrant._backends.gguf import GgufBackend

WITHOUT = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1].split(",")))
from calibrant._cli import main
main(sys.argv[2:])
"""
CACHE_ROUNDING = 0.02  # llama.cpp keeps keys and values in float16


def by_llama_cpp(peers, model, text, window, *more):
    command = [peers / "llama/bin/llama-perplexity", "-m", model, "-f", text, "-c", str(window), "-t", "1", *more]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def perplexity_by_llama_cpp(*arguments):
    return float(re.search(r"Final estimate: PPL = (\S+)", by_llama_cpp(*arguments))[1])


def divergence_by_llama_cpp(peers, model, text, window, base, *more):
    """The KL, the share with the same top token, and the perplexity."""
    said = by_llama_cpp(peers, model, text, window, "--kl-divergence-base", base, "--kl-divergence", *more)
    names = r"Mean +KLD", "Same top p", r"Mean PPL\(Q\)"
    kl, same, perplexity = (float(re.search(rf"{name} *: +([\d.]+)", said)[1]) for name in names)
    return kl, same / 100, perplexity


@pytest.mark.parametrize(
    "options", [{}, {"window": 16, "stride": 5}, {"protocol": "joined", "window": 600}, {"score": "all"}]
)
def test_it_scores_as_transformers_does(chat_models, tiny_ggufs, rng, options):
    rows = [*sentences(rng, 5), " ".join(sentences(rng, 50)), "né 🦆 <|im_end|>\n\n"]
    if "protocol" not in options:
        rows += [*tiny.conversations(rng, 3), {"prompt": "an e", "completion": "el 🦆"}]
    ours = cb.score(cb.gguf.LanguageModel(tiny_ggufs[0], **options), rows)
    theirs = cb.score(cb.hf.LanguageModel(chat_models[0], **options), rows)
    assert ours.logprob == pytest.approx(theirs.logprob, abs=CACHE_ROUNDING)
    for name in ("text", "nbytes", "documents"):
        assert getattr(columns(ours), name).tolist() == getattr(columns(theirs), name).tolist()
    assert cb.evaluate({"gguf": ours, "hf": theirs}).comparisons[0].loss == "log"


def test_it_holds_no_more_than_a_step_of_logits_and_copies_none(tiny_ggufs):
    runtime = backend(cb.gguf.LanguageModel(tiny_ggufs[0]))
    with runtime.running(1024):
        chunks = list(runtime.logits(np.zeros((2, 1024), int), np.ones((2, 1024), bool)))
    assert list(map(len, chunks)) == [512] * 4 and len({chunk.ctypes.data for chunk in chunks}) == 1


@pytest.mark.parametrize("adds_beginning", [False, True])
def test_the_protocol_is_llama_perplexitys(cli, peers, chat_models, rng, adds_beginning):
    Path("d.txt").write_text("\n\n".join(sentences(rng, 150)) + " <|im_end|> a\\nb\n\n")
    tiny.as_gguf(chat_models[0], "m.gguf", adds_beginning)
    found = cli("evaluate", "m.gguf", "--data", "d.txt", "--protocol", "llama.cpp", "--window", 64, "--json").json
    wanted = perplexity_by_llama_cpp(peers, "m.gguf", "d.txt", 64)
    assert found["models"]["m"]["perplexity"]["mean"] == pytest.approx(wanted, rel=1e-4)


def test_offsets_with_real_vocabularies(peers, tiny_ggufs):
    text = "  Two  spaces,\tné 🦆 潮汐\n\n and a tail "
    for name in ("llama-spm", "llama-bpe", "qwen2", "phi-3", "gpt-neox", "deepseek-coder"):
        words = GgufBackend(str(peers / f"llama-source/models/ggml-vocab-{name}.gguf"), ModelOptions())
        (tokens,) = words.encode([text])
        decoded = words.decode([tokens.ids[: at + 1] for at in range(len(tokens.ids))])
        added = len(decoded[-1]) - len(text)  # a first space
        assert tokens.ends[-1] == len(text) and decoded[-1].endswith(text)
        assert all(abs(end - len(part) + added) <= 1 for end, part in zip(tokens.ends, decoded, strict=True))


def test_the_command_line_needs_no_torch(cli, tiny_ggufs, rng):
    write_rows("chat.jsonl", tiny.conversations(rng, 20))
    shutil.copy(tiny_ggufs[0], "m-10.gguf"), shutil.copy(tiny_ggufs[1], "m-9.gguf"), shutil.copy(tiny_ggufs[0], "blob")
    sources = ["m-*.gguf", "one=m-9.gguf,threads=1,gpu_layers=0", "gguf:blob"]
    command = [
        sys.executable,
        "-c",
        WITHOUT,
        "torch,transformers",
        "evaluate",
        *sources,
        "--data",
        "chat.jsonl",
        "--json",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert all(line.startswith(("read: ", "warning: ")) for line in done.stderr.splitlines()), done.stderr
    found = json.loads(done.stdout)["models"]
    assert list(found) == ["m-9", "m-10", "one", "blob"] and found["m-9"]["calibration"]
    assert found["one"]["perplexity"] == pytest.approx(found["m-9"]["perplexity"], rel=1e-4)
    assert re.fullmatch(
        r"llama.cpp \(ggml [\d.]+, \S+\) through llama-cpp-python [\d.]+", found["one"]["settings"]["runtime"]
    )
    assert (
        found["blob"]["settings"]["weights"]
        == found["m-10"]["settings"]["weights"]
        != found["m-9"]["settings"]["weights"]
    )


def test_a_map_and_first_tokens(cli, tiny_ggufs, rng):
    Path("d.txt").write_text("\n".join(texts := sentences(rng, 40)))
    cli("calibrate", tiny_ggufs[0], "--data", "d.txt", "-o", "mended")
    assert (
        cli("evaluate", tiny_ggufs[0], "mended", "--data", "d.txt", "--json").json["comparisons"][0]["winner"]
        == "mended"
    )
    model = cb.load("mended")
    assert isinstance(model, cb.gguf.LanguageModel)
    assert only(cb.evaluate(cb.score(model.first_tokens(2), texts, samples=128))).calibration.samples


def test_a_bad_file_is_one_error_before_any_scoring(cli, tiny_ggufs, monkeypatch):
    monkeypatch.setattr("llama_cpp.llama_decode", pytest.fail)
    whole = tiny_ggufs[0].read_bytes()
    Path("d.txt").write_text("a text"), Path("blob").write_bytes(whole)
    for name, content in {"empty": b"", "head": whole[:900], "most": whole[:-100], "page": b"<html>" * 99}.items():
        Path(f"{name}.gguf").write_bytes(content)
        (line,) = cli("evaluate", tiny_ggufs[0], f"{name}.gguf", "--data", "d.txt", status=2).err.splitlines()
        assert "cut off or damaged" in line
    for source, message in {
        "x=gone.gguf,threads=2": "there is no file 'gone.gguf'",
        "blob": "write gguf:FILE",
        f"{tiny_ggufs[0]},dtype=float16": "does not apply",
        f"{tiny_ggufs[0]},threads=0": "at least 1",
    }.items():
        assert message in cli("evaluate", source, "--data", "d.txt", status=2).err
    assert "--data" in cli("evaluate", tiny_ggufs[0], status=2).err


def test_a_missing_extra(tmp_path):
    (tmp_path / "m.gguf").touch(), (tmp_path / "d.txt").write_text("a text")
    command = [sys.executable, "-c", WITHOUT, "llama_cpp", "evaluate", "m.gguf", "--data", "d.txt"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and "pip install '.[gguf]'" in line


def test_a_reference_may_be_of_another_back_end(cli, chat_models, tiny_ggufs, rng):
    write_rows("chat.jsonl", tiny.conversations(rng, 10))
    sides = [(f"hf:{folder}", file) for folder, file in zip(chat_models, tiny_ggufs, strict=True)]
    for reference in sides[0]:
        models = {"same": sides[0][reference == sides[0][0]], "hf": sides[1][0], "gguf": sides[1][1]}
        found = cb.run(models, "chat.jsonl", reference=reference, sketch="all", losses="log")
        same, hf, gguf = (model.reference.kl.mean for model in found.models.values())
        assert 0 < same < 1e-4 and hf == pytest.approx(gguf, rel=0.01) and hf > 0.01


@pytest.mark.parametrize("adds_beginning", [False, True])
def test_llama_cpps_base_file_is_a_reference(cli, peers, chat_models, rng, adds_beginning):
    (
        Path("d.txt").write_text("\n".join(sentences(rng, 150))),
        Path("other.txt").write_text("\n".join(sentences(rng, 99))),
    )
    for name, folder in zip("pq", chat_models, strict=True):
        tiny.as_gguf(folder, f"{name}.gguf", adds_beginning)
    for more, windows in (((), None), (("--chunks", "7"), 7)):
        by_llama_cpp(peers, "p.gguf", "d.txt", 64, "--kl-divergence-base", "base", *more)
        kl, same, _ = divergence_by_llama_cpp(peers, "q.gguf", "d.txt", 64, "base")
        result = cb.run("q.gguf", "d.txt", reference="base")
        found = only(result).reference
        assert (found.kl.mean, found.top1_agreement.mean) == pytest.approx((kl, same), rel=1e-3)
        assert "clips" in str(result.warnings) and (not windows or only(result).observations == 31 * windows)
    Path("cut").write_bytes(Path("base").read_bytes()[:-9])
    for arguments, message in {
        ("d.txt", "--reference", "cut"): "cut off or damaged",
        ("d.txt", "--reference", "base", "--window", 32): "differ in --window",
        ("d.txt", "--reference", "base", "--protocol", "documents"): "differ in --protocol",
        ("other.txt", "--reference", "base"): "either the data or the tokenizer",
    }.items():
        assert message in cli("evaluate", "q.gguf", "--data", *arguments, status=2).err


@pytest.mark.slow
def test_a_short_reply_is_rounded_as_a_long_one_is(smol):
    model, text = cb.gguf.LanguageModel(smol / "Q8_0.gguf"), (smol / "wiki.txt").read_text()[:400]
    whole, short = cb.score(model, [text]).logprob, cb.score(model, [text[:40]]).logprob
    assert short[:-1] == pytest.approx(whole[: len(short) - 1], abs=0.01)


@pytest.mark.slow
def test_real_files_match_llama_perplexity(cli, peers, smol, monkeypatch):
    """Each file's logits are computed once, and then remembered."""
    compute, known = GgufBackend.logits, {}

    def remembered(runtime, tokens, wanted):
        if (key := (runtime.name, tokens.tobytes(), wanted.tobytes())) not in known:
            known[key] = [chunk.copy() for chunk in compute(runtime, tokens, wanted)]
        return iter(known[key])

    monkeypatch.setattr(GgufBackend, "logits", remembered)
    (text := Path("two-windows.txt")).write_text((smol / "wiki.txt").read_text()[:5000])
    f16, files = smol / "f16.gguf", [smol / "Q8_0.gguf", smol / "Q4_0.gguf"]
    perplexity = perplexity_by_llama_cpp(peers, f16, text, 512, "--kl-divergence-base", "base")
    wanted = [divergence_by_llama_cpp(peers, file, text, 512, "base") for file in files]
    assert 0 < 20 * wanted[0][0] < wanted[1][0]
    for sketch in ("all", 272):
        cli(
            "score",
            f16,
            "--data",
            text,
            "--protocol",
            "llama.cpp",
            "--keep-distribution",
            "--sketch",
            sketch,
            "-o",
            sketch,
        )
    kept = only(cb.run("272"))
    assert kept.observations == 510 and kept.perplexity.mean == pytest.approx(perplexity, rel=1e-3)
    assert Path("272").stat().st_size < 2500 * 510
    lines = [f"{Path('272').stat().st_size:,} bytes against {Path('base').stat().st_size:,}; llama.cpp: {wanted}"]
    for reference, sketch in ((f16, "all"), ("all", "all"), ("base", "all"), (f16, None), ("272", None)):
        result = cb.run(files, text, protocol="llama.cpp", reference=reference, sketch=sketch, losses="log")
        for model, (kl, same, perplexity) in zip(result.models.values(), wanted, strict=True):
            found = model.reference
            lines.append(f"{Path(reference).name} {sketch} {found.kl.mean:.6f} {found.top1_agreement.mean:.4f}")
            assert found.kl.mean == pytest.approx(kl, rel=0.02 if sketch else 0.04)
            assert found.top1_agreement.mean == pytest.approx(same, abs=3e-3)  # its rounded codes can tie
            assert model.perplexity.mean == pytest.approx(perplexity, rel=1e-3)
    print(*lines, sep="\n")
