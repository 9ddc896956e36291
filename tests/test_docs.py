"""The manual's `pycon` and `console` examples run, and what it names exists."""

import doctest
import json
import re
import runpy
import shlex
import tomllib
from pathlib import Path

import pytest
from worlds import sentences, write_rows

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")))}
TEXTS = {name: page.read_text("utf-8") for name, page in PAGES.items()}
EXAMPLE = re.compile(r"^```(pycon|console)\n(.*?)^```", re.DOTALL | re.MULTILINE)
HUB_IDS = ("distilbert/distilgpt2", "openai-community/gpt2")
CHAT_IDS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "my-lora")


def write_inputs(rng):
    words = " ".join(sentences(rng, 3000)).split()
    for index, name in enumerate(("train", "valid", "test")):
        Path(f"{name}.txt").write_text("\n".join(words[index::3]))
    for name in ("articles", "more-articles"):
        Path(f"{name}.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in sentences(rng, 40)))


def typed(cli, line):
    command, _, file = line.partition(" > ")
    out = cli(*shlex.split(command)).out
    if file:
        Path(file).write_text(out)
    return out


@pytest.mark.slow
def test_the_readmes_example_prints_what_it_shows(cli):
    for model in HUB_IDS:
        pytest.importorskip("tiny").on_the_hub(model)
    for step in EXAMPLE.search(TEXTS["README.md"])[2].split("$ calibrant ")[1:]:
        command, _, shown = step.replace("\\\n", "").partition("\n")
        out = typed(cli, command)
    number = re.compile(r"\d+\.\d+")  # whose last digit may depend on the processor
    assert number.sub("", out).split() == number.sub("", shown).split()
    assert list(map(float, number.findall(out))) == pytest.approx(list(map(float, number.findall(shown))), rel=0.01)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] if "--workers" in text else [])
        for name, text in TEXTS.items()
        if EXAMPLE.search(text)
    ],
)
def test_the_examples_run(name, cli, rng, request):
    """Tiny models stand in for those of the hub, so the output of commands that name one is not compared."""
    write_inputs(rng)
    names = {"texts": sentences(rng, 40)}
    for kind, shown in EXAMPLE.findall(TEXTS[name]):
        block = shown
        if any(word in shown for word in (*HUB_IDS, "torch")):
            for model, folder in zip(HUB_IDS, request.getfixturevalue("tiny_models"), strict=True):
                block = block.replace(model, str(folder))
        if CHAT_IDS[0] in shown:
            for model, folder in zip(CHAT_IDS, request.getfixturevalue("chat_models"), strict=True):
                block = block.replace(model, str(folder))
            chats = pytest.importorskip("tiny").conversations(rng, 20)
            write_rows("chat.jsonl", [row | {"topic": at % 2} for at, row in enumerate(chats)])
        if kind == "pycon":
            example = doctest.DocTestParser().get_doctest(block, names, name, name, 0)
            report = []
            runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
            assert not runner.run(example, out=report.append, clear_globs=False).failed, "".join(report)
            names = example.globs
            continue
        for step in block.split("$ calibrant ")[1:]:
            command, *lines = step.replace("\\\n", "").splitlines()
            out = " ".join(typed(cli, command).split())
            assert block != shown or all(" ".join(line.split()) in out for line in lines), out


@pytest.mark.parametrize("name", TEXTS)
def test_links_and_named_tests_exist(name):
    for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", TEXTS[name]):
        path = PAGES[name].parent / (target or name)
        assert path.exists(), target
        titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
    tests = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/**/*.py"))
    assert not [test for test in re.findall(r"`(test_\w+)`", TEXTS[name]) if f"def {test}(" not in tests]


def test_the_architecture_page_has_the_layers_of_the_import_check():
    contract, _ = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    rows = re.findall(r"^\| (`.*?) \|", TEXTS["architecture.md"].partition("## Layers")[2], re.MULTILINE)
    assert re.findall(r"\w+", " ".join(rows)) == re.findall(r"\w+", " ".join(contract["layers"]))


def test_the_api_reference_is_current():
    pytest.importorskip("transformers")
    pytest.importorskip("torch")
    assert runpy.run_path(str(ROOT / "docs/api.py"))["page"]() == TEXTS["api.md"], "run: python docs/api.py"
