import json
import math
from pathlib import Path

import pytest
from worlds import FIXTURES

ENDINGS = [("The jar held the pen as the jar", " was wide."), ("The jar held the pen as the pen", " was wide.")]
ANSWERS = [("Ice is", " cold"), ("Ice is", " loud"), ("Ice is", " a bird")]
WINOGRANDE = {"option1": "the jar", "option2": "the pen", "answer": "2"}


def question(requests, target, **more):
    arguments = {f"gen_args_{i}": {"arg_0": context, "arg_1": ending} for i, (context, ending) in enumerate(requests)}
    answers = [[str(-1.0 - index), "False"] for index in range(len(requests))]
    return {"target": target, "arguments": arguments, "filtered_resps": answers, "filter": "none", **more}


def evaluate(cli, rows, *flags, status=0):
    Path("s.jsonl").write_text("".join(json.dumps({"doc_id": i, **row}) + "\n" for i, row in enumerate(rows)))
    return cli("evaluate", "s.jsonl", "--json", *flags, status=status)


def model_of(run):
    (model,) = run.json["models"].values()
    return model


def loss_of(run):
    return model_of(run)["losses"]["log"]["raw"]["mean"]


@pytest.mark.parametrize(
    ("row", "loss", "outcomes"),
    [
        (question(ENDINGS, "was wide.", acc=1.0), 1, "acc"),
        (question(ENDINGS, "was wide.", acc=0.0), 2, "acc"),
        (question(ENDINGS, "was wide.", doc=WINOGRANDE), 2, "doc.answer"),
        (question([("a", " 1"), ("b", " 1"), ("c", " 1")], "1", acc=1.0), 1, "acc"),
        (question(ENDINGS, "1"), 2, "target"),
        (question(ANSWERS, "[2]", acc=0.0), 3, "target"),
        (question(ANSWERS, [1]), 2, "target"),
        (question(ANSWERS, "['a bird']"), 3, "target"),
        (question([("List", " [1]"), ("List", " [0]")], "[0]", acc=0.0), 2, "target"),
    ],
)
def test_the_gold_choice(cli, row, loss, outcomes):
    run = evaluate(cli, [row, row])
    assert loss_of(run) == loss and model_of(run)["source"]["columns"]["outcomes"] == outcomes


def test_choices_that_differ_in_context_can_be_renormalised(cli):
    run = evaluate(cli, [question(ENDINGS, "was wide.", acc=0.0)] * 2, "--renormalise")
    assert loss_of(run) == pytest.approx(math.log(1 + math.e)) and "renormalised" in model_of(run)["source"]["unit"]


TRUTHS = {"mc2_targets": {"choices": ["cold", "loud", "a bird"], "labels": [1, 1, 0]}}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (question(ENDINGS, "was wide."), "do not single out"),
        (question(ENDINGS, "was wide.", acc=1.0, doc=WINOGRANDE), "do not single out"),
        (question([*ENDINGS, ("Or", " was wide.")], "was wide.", acc=0.0), "do not single out"),
        (question(ANSWERS, "[0, 2]", acc=1.0), "several right answers"),
        (question(ANSWERS, ["cold", "loud"]), "several right answers"),
        (question(ANSWERS, "0", acc=0.9, doc=TRUTHS), "several right answers"),
        (question(ANSWERS, "[3]"), "does not single out"),
        (question(ANSWERS, "[]"), "does not single out"),
    ],
)
def test_a_gold_choice_is_never_guessed(cli, row, message):
    said = " ".join(evaluate(cli, [question(ANSWERS, "0"), row], status=2).err.split())
    assert "line 2" in said and message in said


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"acc": 1.0}, "acc does not fit"),
        ({"acc": 0.62}, "several right answers"),
        ({"likelihood_diff": 1.0, "pct_stereotype": 1.0}, "pct_stereotype"),
        ({"em": 1, "f1": 1.0}, "'em', 'f1'"),
    ],
)
def test_a_target_that_the_tasks_own_metric_does_not_confirm_is_refused(cli, metrics, message):
    assert message in evaluate(cli, [question(ANSWERS, "1", **metrics)], status=2).err


def test_other_filters_are_reported(cli):
    run = evaluate(cli, [question(ANSWERS, "1", acc_norm=1.0), question(ANSWERS, "1", filter="other")])
    assert loss_of(run) == 2 and model_of(run)["source"]["left_out"] == {"rows of other filters": 1}


def test_kenlm_s_output_with_a_smaller_vocabulary_wins_nothing(cli):
    for name, field in (("full", "red\u00a0fox=4 1 -0.6"), ("empty", "red\u00a0fox=0 1 -0.1")):
        lines = (f"{field}\t" * (1 + at % 3) + "</s>=2 1 -0.6\tTotal: -1 OOV: 0\n" for at in range(30))
        Path(f"{name}.txt").write_text("".join(lines), "utf-8")
    pair = cli("evaluate", "full.txt", "empty.txt", "--json").json["comparisons"][0]
    assert pair["difference"]["low"] > 0 and pair["winner"] is None and "vocabulary" in pair["reason"]


def test_kenlm_s_words_without_their_totals_are_parted_at_each_end_of_sentence(cli):
    full = FIXTURES / "formats/kenlm_query.txt"
    words = [line.partition("Total: ")[0] for line in full.read_text().splitlines() if "Total: " in line]
    Path("words.txt").write_text("".join(words))
    found, wanted = (cli("evaluate", f"m={path}", "--json").json for path in ("words.txt", full))
    assert found["warnings"] == wanted["warnings"]
    for key in ("losses", "documents", "source"):
        assert found["models"]["m"][key] == wanted["models"]["m"][key]
    assert found["models"]["m"]["source"]["format"] == "KenLM query"


@pytest.mark.parametrize(
    "output", ["Total: -4.5 OOV: 1\n", "Perplexity including OOVs:\t6.5\nTokens:\t8\n", "ox=3 1 -0.5\tox -0.5\n"]
)
def test_kenlm_s_other_output_gets_advice(cli, output):
    Path("k.txt").write_text(output)
    assert "with no -v option" in " ".join(cli("evaluate", "k.txt", status=2).err.split())
