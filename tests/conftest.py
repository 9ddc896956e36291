import csv
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import settings

from calibrant._cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

DATA = Path(__file__).parents[2] / "shared" / "data"
PEERS = Path(sys.prefix, "peers")
if (PEERS / "llama/lib").is_dir():
    os.environ.setdefault("LLAMA_CPP_LIB_PATH", str(PEERS / "llama/lib"))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def data():
    if not DATA.is_dir():
        pytest.skip("the reference data is not beside this checkout, in ../shared/data")
    return DATA


@pytest.fixture(scope="session")
def peers():
    if not (PEERS / "query").exists():
        pytest.skip("llama.cpp and KenLM are not built; run .ci/peers")
    return PEERS


@pytest.fixture(scope="session")
def chat_models(tmp_path_factory):
    """Folders of a small random Llama with a chat template, and of a copy with its weights moved a little."""
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("transformers")
    import tiny

    network, tokenizer, folders = tiny.llama(), tiny.tokenizer(), []
    for name in ("base", "tuned"):
        folders.append(tmp_path_factory.mktemp(name))
        network.save_pretrained(folders[-1]), tokenizer.save_pretrained(folders[-1])
        for weight in network.parameters():
            weight.data += 0.02 * torch.randn_like(weight)
    return folders


@pytest.fixture(scope="session")
def tiny_ggufs(chat_models, tmp_path_factory):
    """The same two models as GGUF files."""
    pytest.importorskip("llama_cpp"), pytest.importorskip("gguf")
    import tiny

    folder = tmp_path_factory.mktemp("gguf")
    return [tiny.as_gguf(model, folder / f"{name}.gguf") for model, name in zip(chat_models, "ab", strict=True)]


@pytest.fixture(scope="session")
def smol(peers, data):
    """A folder with SmolLM2 as `f16.gguf`, `Q8_0.gguf` and `Q4_0.gguf`, and 20 texts as `wiki.txt`. It is kept."""
    import tiny
    from huggingface_hub import snapshot_download

    name, folder = tiny.on_the_hub("HuggingFaceTB/SmolLM2-135M-Instruct"), peers / "smol"
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "wiki.txt").exists():
            model = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
            run = partial(subprocess.run, cwd=folder, check=True, capture_output=True)
            converter = peers / "llama-source/convert_hf_to_gguf.py"
            run([sys.executable, converter, model, "--outtype", "f16", "--outfile", "f16.gguf"])
            for kind in ("Q8_0", "Q4_0"):
                run([peers / "llama/bin/llama-quantize", "f16.gguf", f"{kind}.gguf", kind])
            lines = (data / "wikitext2-sample.jsonl").read_text().splitlines()[:20]
            (folder / "wiki.txt").write_text("".join(json.loads(line)["text"] + "\n" for line in lines))
    return folder


@pytest.fixture(scope="session")
def noisy_words(data):
    rows = list(csv.reader((data / "words-noisy.csv").read_text().splitlines()))[1:]
    probs = np.array([float(row[1]) for row in rows])
    return [row[0] for row in rows], probs / probs.sum()


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert exit_.value.code == status, err
        parsed = json.loads(out, parse_constant=pytest.fail) if "--json" in arguments and status < 2 else None
        return SimpleNamespace(out=out, err=err, json=parsed)

    return run


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """Folders of two small random GPT-2s that share a byte-level tokenizer."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    vocabulary = {token: index for index, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"])}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    folders = []
    for seed, scale in enumerate((0.2, 0.4)):
        torch.manual_seed(seed)
        config = transformers.GPT2Config(
            vocab_size=257,
            n_positions=64,
            n_embd=16,
            n_layer=1,
            n_head=2,
            initializer_range=scale,
            bos_token_id=256,
            eos_token_id=256,
        )
        folders.append(tmp_path_factory.mktemp(f"model{seed}"))
        transformers.GPT2LMHeadModel(config).save_pretrained(folders[-1])
        tokenizer.save_pretrained(folders[-1])
    return folders
