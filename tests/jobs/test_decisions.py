"""Classifiers, recommenders and hosted models, each from its own files to a decision and a repair."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, softmax
from worlds import only, sentences, write_rows

import calibrant as cb

NAMES = np.array(["cat", "dog", "eel"])


@pytest.fixture
def world(rng, cli):
    """Logits of three classes and their labels, which are in `labels.csv` in another order."""
    logits = 1.5 * rng.normal(size=(300, 3))
    targets = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    labels = pd.DataFrame(
        {"id": [f"r{row}" for row in range(300)], "label": NAMES[targets], "half": np.arange(300) % 2}
    )
    labels.sample(frac=1, random_state=0).to_csv("labels.csv", index=False)
    return logits, targets


def submit(file, logits):
    table = pd.DataFrame(softmax(logits, axis=1), columns=NAMES)
    table.insert(0, "id", [f"r{row}" for row in range(len(logits))])
    table.to_csv(file, index=False)
    return table


def figures(cli, *arguments):
    model, *_ = cli("evaluate", *arguments, "--json").json["models"].values()
    return {name: value["mean"] for name, value in model["metrics"].items()} | {
        "log": model["losses"]["log"]["raw"]["mean"]
    }


def log_loss(logits, targets, weights=None):
    return np.average(-log_softmax(logits, axis=1)[np.arange(len(targets)), targets], weights=weights)


def test_labels_are_joined_by_id_and_classes_get_their_metrics(world, cli):
    logits, targets = world
    submit("a.csv", logits)
    submit("b.csv", logits[:, ::-1]).iloc[::-1].to_csv("b.csv", index=False)
    found = figures(cli, "a.csv", "--targets", "labels.csv")
    assert list(found) == ["accuracy", "brier", "ece", "log"]
    assert [found["accuracy"], found["log"]] == pytest.approx(
        [np.mean(logits.argmax(axis=1) == targets), log_loss(*world)]
    )
    gate = "--rank-by", "accuracy", "--fail-if-worse", 0.05
    result = cli(
        "evaluate", "a.csv", "b.csv", "--targets", "labels.csv", "--by", "half", *gate, "--json", status=1
    ).json
    assert [
        [pair["winner"] for pair in part["comparisons"] if pair["loss"] == "accuracy"] for part in result["slices"]
    ] == [["a"]] * 2


@pytest.mark.parametrize(
    ("edit", "edit_labels", "message"),
    [
        (lambda t: t[t.id != "r7"], None, "no prediction for the id 'r7'"),
        (lambda t: pd.concat([t, t[7:8]]), None, "id 'r7' has two predictions"),
        (None, lambda t: t[t.id != "r7"], "id 'r7' is not in labels.csv"),
        (None, lambda t: pd.concat([t, t[t.id == "r7"]]), "id 'r7' comes twice"),
    ],
)
def test_missing_and_repeated_ids_are_refused(world, cli, edit, edit_labels, message):
    submit("a.csv", world[0]).pipe(edit or pd.DataFrame).to_csv("a.csv", index=False)
    pd.read_csv("labels.csv").pipe(edit_labels or pd.DataFrame).to_csv("labels.csv", index=False)
    assert message in cli("evaluate", "a.csv", "--targets", "labels.csv", status=2).err


def test_the_layouts_of_competitions(world, cli):
    logits, targets = world
    table = submit("a.csv", logits)
    table[:100].to_csv("part1.csv", index=False), table[100:].to_csv("part2.csv", index=False)
    pd.DataFrame(np.eye(3, dtype=int)[targets], columns=NAMES).assign(id=table.id, Usage="Public").iloc[:, ::-1].to_csv(
        "one-hot.csv", index=False
    )
    np.savez("a.npz", id=table.id.to_numpy(str), logits=logits)
    pd.DataFrame({"id": table.id, "y": targets}).to_parquet("numbers.parquet")
    for source, labels in (("part*.csv", "labels.csv"), ("a.csv", "one-hot.csv"), ("a.npz", "numbers.parquet")):
        assert figures(cli, source, "--targets", labels)["log"] == pytest.approx(log_loss(*world))

    survived, p = (targets == 0) * 1, softmax(logits, axis=1)[:, 0]
    pd.DataFrame({"PassengerId": range(300), "Survived": p}).to_csv("b.csv", index=False)
    pd.DataFrame({"PassengerId": range(300), "Survived": survived, "Fare": p[::-1]})[::-1].to_csv("c.csv", index=False)
    assert figures(cli, "b.csv", "--targets", "c.csv")["brier"] == pytest.approx(np.mean((p - survived) ** 2))


def test_weights_soft_labels_and_columns_in_tables(world, cli, rng):
    logits, targets = world
    weights, truth = rng.random(300), softmax(logits, axis=1)
    table = submit("a.csv", logits).assign(label=NAMES[targets], weight=weights, size=targets + 1.0)
    table.to_csv("a.csv", index=False)
    assert "--sample-weight weight" in cli("evaluate", "a.csv", status=2).err
    found = figures(cli, "a.csv", "--sample-weight", "weight", "--metric", "column:size")
    assert list(found.values()) == pytest.approx([np.average(targets + 1, weights=weights), log_loss(*world, weights)])

    table.assign(size=table["size"] * 2).to_csv("b.csv", index=False)
    both = "evaluate", "a.csv", "b.csv", "--weight-column", "none", "--json", "--metric"
    assert "column:size:lower" in cli(*both, "column:size").json["comparisons"][-1]["reason"]
    assert [cli(*both, f"column:size:{way}").json["comparisons"][-1]["winner"] for way in ("lower", "higher")] == [
        "a",
        "b",
    ]
    table.assign(weight=weights * (np.arange(300) != 4) - (np.arange(300) == 4)).to_csv("a.csv", index=False)
    assert "row 5, column 'weight'" in cli("evaluate", "a.csv", "--sample-weight", "weight", status=2).err

    entropy = -(truth * np.log(truth)).sum(axis=1).mean()
    for prefix, flags in (("label_", ()), ("votes.", ("--soft-labels", "votes."))):
        submit("c.csv", logits).join(pd.DataFrame(truth, columns=np.char.add(prefix, NAMES)).iloc[:, ::-1]).to_csv(
            "c.csv", index=False
        )
        assert figures(cli, "c.csv", *flags)["log"] == pytest.approx(entropy)
    write_rows("d.jsonl", [{"logits": x, "label": y} for x, y in zip(logits.tolist(), truth.tolist(), strict=True)])
    np.savez("e.npz", logits=logits, targets=truth)
    assert [figures(cli, file)["log"] for file in ("d.jsonl", "e.npz")] == pytest.approx([entropy] * 2)


def test_a_repair_is_applied_to_unlabelled_rows_by_name(world, cli):
    logits, _ = world
    submit("valid.csv", 3 * logits + [1, 0, 0])
    cli("calibrate", "valid.csv", "--targets", "labels.csv", "--class-bias", "-o", "map")
    expected = np.exp(cb.load("map")(logits))
    new = submit("new.csv", logits).assign(code="007", note='a, "b"')[["note", "eel", "id", "cat", "code", "dog"]]
    new.to_csv("new.csv", index=False)
    cli("apply", "map", "new.csv", "-o", "out.csv")
    out = pd.read_csv("out.csv", dtype={"code": str})
    assert list(out) == list(new) and out.drop(columns=NAMES).equals(new.drop(columns=NAMES))
    assert out[NAMES].to_numpy() == pytest.approx(expected)
    assert "--force" in cli("apply", "map", "new.csv", "-o", "out.csv", status=2).err

    rows = [
        {"meta": {"n": 10**20}, **dict(zip(np.char.add("logit_", NAMES).tolist(), x, strict=True))}
        for x in logits.tolist()
    ]
    write_rows("new.jsonl", rows)
    cli("apply", "map", "new.jsonl", "-o", "out.jsonl")
    first = json.loads(Path("out.jsonl").read_text().partition("\n")[0])
    assert first.pop("meta") == {"n": 10**20} and first == pytest.approx(
        dict(zip(np.char.add("prob_", NAMES), expected[0], strict=True))
    )
    np.savez("new.npz", logits=logits, id=np.arange(300))
    cli("apply", "map", "new.npz", "-o", "out.npz")
    with np.load("out.npz") as arrays:
        assert arrays["probs"] == pytest.approx(expected) and arrays["id"][-1] == 299
    new.rename(columns={"eel": "emu"}).to_csv("new.csv", index=False)
    assert "'eel' is in only one" in cli("apply", "map", "new.csv", "-o", "other.csv", status=2).err
    assert not Path("other.csv").exists()


def test_a_users_own_loss(world, cli):
    submit("a.csv", world[0])
    Path("mine.py").write_text("import calibrant\ntwice = calibrant.Loss('twice', lambda logprob: -2 * logprob)\n")
    command = "evaluate", "a.csv", "--targets", "labels.csv", "--loss"
    found = cli(*command, "mine.py:twice", "--json").json["models"]["a"]["losses"]["twice"]["raw"]["mean"]
    assert found == pytest.approx(2 * log_loss(*world))
    assert "--loss mine.py:twice" in cli(*command, "mine.py:other", status=2).err
    with pytest.raises(cb.CalibrantError, match="unknown loss"):
        cb.loss("mine.py:twice")


@pytest.fixture
def candidates(rng, cli):
    """A shuffled long table of 400 sets of 2 to 40 items, whose scores are true logits."""
    sizes = rng.integers(2, 41, 400)
    table = pd.DataFrame(
        {"user": np.repeat(np.arange(400), sizes), "item": np.concatenate([rng.permutation(500)[:n] for n in sizes])}
    )
    table["score"] = 2 * rng.normal(size=len(table))
    utility = table.score + rng.gumbel(size=len(table))
    table["label"] = (utility == utility.groupby(table.user).transform("max")) * 1
    return table.sample(frac=1, random_state=0)


def test_candidates_in_any_order_and_of_any_number(candidates, cli):
    table = candidates
    table.loc[(table.label == 0) & (table.item < 50), "score"] = -np.inf
    table[:3000].to_csv("part1.csv", index=False), table[3000:].to_csv("part2.csv", index=False)
    by_user, came = table.groupby("user").score, table.label == 1
    rank, logprob = by_user.rank(ascending=False)[came], by_user.transform(log_softmax)[came]
    expected = {
        "ndcg:10": np.mean((rank <= 10) / np.log2(1 + rank)),
        "top:10": np.mean(rank <= 10),
        "mrr": np.mean(1 / rank),
        "log": -logprob.mean(),
    }
    assert figures(cli, "part*.csv", "--candidates", "user") == pytest.approx(expected)
    assert any("sampled candidates" in text for text in cb.run("part*.csv", candidates="user").warnings)
    table.drop(columns="label").to_csv("scores.csv", index=False)
    table[came][["user", "item"]].to_csv("came.csv", index=False)
    assert figures(cli, "scores.csv", "--candidates", "user", "--targets", "came.csv") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t[(t.user != 7) | (t.label == 0)], "the set '7' has no item that came"),
        (lambda t: t.assign(label=t.label | (t.user == 7)), "the set '7' has several items that came"),
        (lambda t: pd.concat([t, t[(t.user == 7) & (t.label == 0)][:1]]), "the set '7' lists the item"),
        (lambda t: t.assign(label=t.label * 4), "graded labels"),
    ],
)
def test_unsound_sets_are_refused(candidates, cli, edit, message):
    edit(candidates).to_csv("a.csv", index=False)
    assert message in cli("evaluate", "a.csv", "--candidates", "user", status=2).err


def test_scores_are_judged_after_a_map_whatever_their_scale(candidates, cli, rng):
    table = candidates
    table.assign(score=table.score + 1.5 * rng.normal(size=len(table))).to_csv("noisy.csv", index=False)
    table.assign(score=table.score * 1e-4).to_csv("small.csv", index=False)
    table.assign(score=table.score * 1e3)[::-1].to_csv("large.csv", index=False)
    files = ["noisy.csv", "small.csv", "large.csv"]
    raw = cb.run(files, candidates="user", losses="log")
    assert raw.comparisons[0].winner is None and "--recalibrate" in raw.comparisons[0].reason
    assert (raw.ranking[-1].loss, raw.ranking[-1].name) == ("ndcg:10", "noisy")
    assert cb.run(files[:2], candidates="user", values="logits").comparisons[0].winner == "noisy"

    mapped = cb.run(files, candidates="user", losses="log", recalibrate=True)
    assert [pair.winner for pair in mapped.comparisons if pair.loss == "log"] == ["small", "large", None]
    true = -table.groupby("user").score.transform(log_softmax)[table.label == 1].mean()
    _, small, large = (model.losses["log"].raw.mean for model in mapped.models.values())
    assert small == pytest.approx(large, rel=1e-6) and true - 0.01 < small < true + 0.03

    cli("calibrate", "small.csv", "--candidates", "user", "-o", "map")
    cli("apply", "map", "small.csv", "--candidates", "user", "-o", "out.parquet")
    out = pd.read_parquet("out.parquet")
    assert -np.log(out.probability[out.label == "1"]).mean() == pytest.approx(true, abs=0.03)


@pytest.mark.parametrize("factor", [1e-6, 1e-3, 1e4])
def test_a_map_recovers_any_scale_and_keeps_it(world, factor):
    logits, targets = world
    cb.LogitMap.fit(factor * logits, targets).save("map")
    mapping = cb.load("map")
    assert log_loss(mapping(factor * logits), targets) == pytest.approx(log_loss(*world), abs=0.02)
    assert mapping.loss_before > 1.09 > mapping.loss_after


def test_a_document_is_not_judged_by_a_map_that_saw_it(cli, rng):
    """Ten documents, each of 200 copies of a row that is noise. A map that saw them would beat chance."""
    np.savez(
        "a.npz",
        logits=np.repeat(rng.normal(size=(10, 30)), 200, axis=0),
        targets=np.zeros(2000, int),
        documents=np.arange(2000) // 200,
    )
    assert figures(cli, "a.npz", "--recalibrate")["log"] > np.log(30)


def test_language_models_have_metrics_weights_and_recalibration(tiny_models, cli, rng):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    texts, weights = [text[:40] for text in sentences(rng, 30)], rng.random(30)
    write_rows("t.jsonl", [{"text": text, "w": weight} for text, weight in zip(texts, weights, strict=True)])
    network, tokenizer = (
        kind.from_pretrained(tiny_models[0]) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    ranks = []
    for text in texts:
        ids = torch.tensor([256, *tokenizer(text).input_ids])
        logits = network(ids[None]).logits[0, :-1]
        ranks.append((logits >= logits.gather(1, ids[1:, None])).sum(1).numpy())
    expected = np.average(1 / np.concatenate(ranks), weights=np.repeat(weights, list(map(len, ranks))))
    model = f"hf:{tiny_models[0]}"
    cli("score", model, "--data", "t.jsonl", "--metric", "mrr", "--sample-weight", "w", "-o", "s.parquet")
    saved = figures(cli, "s.parquet")
    assert saved["mrr"] == pytest.approx(expected, rel=1e-4)
    result = cb.run([model, f"{model},temperature=0.1"], "t.jsonl", recalibrate=True, sample_weight="w", losses="log")
    assert result.comparisons[0].winner is None and result.ranking[1].value.mean < saved["log"] - 0.05


def respond(file, lists, *, batch=True):
    """Write a chat completion for each list of (token, probability), as a batch or with ids of the user's own."""
    rows = []
    for row, listed in enumerate(lists):
        top = [{"token": token, "logprob": np.log(p)} for token, p in sorted(listed, key=lambda pair: -pair[1])]
        body = {
            "object": "chat.completion",
            "choices": [{"message": {}, "logprobs": {"content": [{**top[0], "top_logprobs": top}]}}],
        }
        rows.append(
            {"custom_id": f"r{row}", "response": {"status_code": 200, "body": body}}
            if batch
            else {"id": f"r{row}", **body}
        )
    write_rows(file, rows)


def spell(q):
    return [
        ("The", 0.1),
        *(
            (variant, share * p)
            for name, p in zip(NAMES, q, strict=True)
            for variant, share in ((f" {name}", 0.5), (name.upper(), 0.3))
        ),
    ]


@pytest.mark.parametrize("batch", [True, False])
def test_a_hosted_model_is_a_classifier(world, cli, batch):
    logits, _ = world
    submit("table.csv", logits)
    respond("a.jsonl", map(spell, softmax(logits, axis=1)), batch=batch)
    expected = figures(cli, "table.csv", "--targets", "labels.csv") | {"outside-choices": 0.2}
    assert figures(cli, "a.jsonl", "--targets", "labels.csv", "--by", "half") == pytest.approx(expected)
    cli("calibrate", "a.jsonl", "--targets", "labels.csv", "-o", "map")
    cli("apply", "map", "a.jsonl", "-o", "out.csv")
    assert pd.read_csv("out.csv", index_col="id").to_numpy() == pytest.approx(np.exp(cb.load("map")(logits)))


def test_a_choice_that_is_not_listed_gives_limits_and_accuracy_stands(world, cli):
    logits, targets = world
    q = softmax(logits, axis=1)
    respond("whole.jsonl", [list(zip(NAMES, row, strict=True)) for row in q])
    respond("cut.jsonl", [[pair for pair in zip(NAMES, row, strict=True) if pair[1] > 0.05] for row in q])
    result = cb.run(["whole.jsonl", "cut.jsonl"], targets="labels.csv")
    whole, cut = result.models.values()
    assert cut.censored == (q <= 0.05).any(axis=1).sum() and cut.calibration is None
    assert cut.metrics["accuracy"].mean == np.mean(logits.argmax(axis=1) == targets)
    for limits, true in (
        (cut.losses["log"].raw, whole.losses["log"].raw),
        (cut.metrics["brier"], whole.metrics["brier"]),
    ):
        assert np.isnan(limits.mean) and 0.6 * true.mean < limits.low < true.mean < limits.high
    assert result.ranking[0].loss == "accuracy" and result.comparisons[0].difference is None


def test_choices_that_a_first_token_cannot_tell_are_refused(world, cli):
    respond("a.jsonl", [[("cat", 0.3), ("do", 0.6)]] * 300)
    assert "'dog' seems to take several tokens" in cli("evaluate", "a.jsonl", "--targets", "labels.csv", status=2).err
    respond("a.jsonl", [[("cat", 0.3), ("dog", 0.6)]] * 300)
    assert (
        "'eel' is none of the choices"
        in cli("evaluate", "a.jsonl", "--targets", "labels.csv", "--choices", "cat,dog", status=2).err
    )


def test_one_column_gets_the_bias_of_the_class_that_it_names(cli, rng):
    logits = rng.normal(size=3000)
    q, is_fraud = 1 / (1 + np.exp(-logits)), logits - 1.5 > rng.logistic(size=3000)
    pd.DataFrame({"fraud": q, "ok": 1 - q, "label": np.where(is_fraud, "fraud", "ok")}).to_csv("v.csv", index=False)
    cli("calibrate", "v.csv", "--class-bias", "-o", "map")
    for column, values, rate in (("p_fraud", q, is_fraud.mean()), ("ok", 1 - q, 1 - is_fraud.mean())):
        pd.DataFrame({column: values}).to_csv("new.csv", index_label="id")
        cli("apply", "map", "new.csv", "--values", "positive", "-o", "out.csv", "--force")
        assert pd.read_csv("out.csv")[column].mean() == pytest.approx(rate, abs=0.01)
    pd.DataFrame({"y_prob": q}).to_csv("new.csv", index=False)
    assert "rename the column after its class" in cli("apply", "map", "new.csv", "-o", "o.csv", status=2).err


def test_an_item_that_was_not_ranked_is_a_miss_and_distances_and_brier_are_refused(cli):
    rows = [(user, item, 1.5 - item, int(item == 0 and user < 30)) for user in range(40) for item in range(3)]
    table = pd.DataFrame(rows, columns=["user", "item", "score", "label"])
    table.to_csv("top.csv", index=False)
    assert "with the score -inf" in cli("evaluate", "top.csv", "--candidates", "user", status=2).err
    missed = pd.DataFrame({"user": range(30, 40), "item": 9, "score": -np.inf, "label": 1})
    pd.concat([table, missed]).to_csv("top.csv", index=False)
    metrics = only(cb.run("top.csv", candidates="user")).metrics
    assert [metrics[name].mean for name in ("top:10", "ndcg:10", "mrr")] == pytest.approx([0.75] * 3)
    assert "no stated scale" in cli("evaluate", "top.csv", "--candidates", "user", "--metric", "brier", status=2).err
    table.rename(columns={"score": "distance"}).to_csv("far.csv", index=False)
    assert "write its negative" in cli("evaluate", "far.csv", "--candidates", "user", status=2).err


def test_outcomes_beside_each_prediction_are_the_labels(cli):
    header = "prob_home,prob_home_outcome,prob_tie,prob_tie_outcome,prob_away,prob_away_outcome"
    Path("games.csv").write_text(f"{header}\n0.5,1,0.3,0,0.2,0\n0.2,0,0.3,0,0.5,1\n0.4,0,0.35,1,0.25,0\n")
    assert only(cb.run("games.csv")).losses["log"].raw.mean == pytest.approx(-np.log([0.5, 0.5, 0.35]).mean())


@pytest.mark.parametrize(("biases", "predicted"), [((), "y_pred"), (("--class-bias",), "y_pred_before_repair")])
def test_columns_that_a_repair_outdates_are_named_so(cli, rng, biases, predicted):
    q, classes = rng.dirichlet(np.ones(3), 300), np.array(["ant", "bee", "cow"])
    table = pd.DataFrame(q, columns=classes).add_prefix("prob_")
    table.assign(label=classes[rng.integers(3, size=300)]).to_csv("v.csv", index=False)
    table.assign(y_pred=classes[q.argmax(axis=1)], confidence=q.max(axis=1)).to_csv("new.csv", index=False)
    cli("calibrate", "v.csv", *biases, "-o", "map")
    cli("apply", "map", "new.csv", "-o", "out.csv")
    assert list(pd.read_csv("out.csv")) == [*table, predicted, "confidence_before_repair"]


def test_separate_forecasts_with_their_outcomes_are_no_classes(cli):
    Path("w.csv").write_text("rain,rain_outcome,snow,snow_outcome\n0.4,1,0.2,0\n0.4,0,0.9,1\n0.4,1,0.3,0\n")
    result = cb.run("w.csv", column="snow", values="positive", text_column="snow_outcome")
    assert only(result).losses["log"].raw.mean == pytest.approx(-np.log([0.8, 0.9, 0.7]).mean())
    assert "soft labels" not in cli("evaluate", "w.csv", status=2).err
