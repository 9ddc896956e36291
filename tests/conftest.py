import csv
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings

from calibrant._cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def data():
    if not DATA.is_dir():
        pytest.skip("the reference data is not beside this checkout, in ../shared/data")
    return DATA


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
