"""The first screen: its answer leads to the right decision, it fits, and every view and saved result gives the same."""

import html
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.special import softmax
from worlds import FIXTURES, lookup, only

import calibrant as cb
from calibrant._checks.caveats import MAJOR_NOTES, MINOR_NOTES
from calibrant._report.screen.compose import compose_screen
from calibrant._report.screen.digits import write_estimate

TOPICS = np.array(["sums", "prose", "code", "law", "chat", "verse"])


def answer(result):
    return compose_screen(result).answer


def fits(text):
    return len(text.splitlines()) <= 24 and max(map(len, text.splitlines())) <= 80


def with_sizes(result, *sizes):
    models = {
        name: replace(model, size=cb.ModelSize(size))
        for (name, model), size in zip(result.models.items(), sizes, strict=True)
    }
    return replace(result, models=models)


@pytest.fixture
def world(rng):
    """True logits of 120 documents on six topics, and a function that scores a copy with noise by topic."""
    true = 2 * rng.normal(size=(120, 40, 30))
    targets = (true + rng.gumbel(size=true.shape)).argmax(axis=-1)
    topics, noise = TOPICS[np.arange(120) % 6], rng.normal(size=true.shape)

    def blur(amount=0.0, **by_topic):
        return true + noise * np.array([by_topic.get(topic, amount) for topic in topics])[:, None, None]

    def score(logits, **options):
        return cb.from_logits(logits, targets, slices={"topic": topics}, **options)

    return blur, score


def classifier(rng, scale=1.0, rows=3000):
    logits = 2 * rng.normal(size=(rows, 5))
    return softmax(scale * logits, axis=1), (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def test_copies_are_weighed_by_size_and_are_further_never_worse(world):
    blur, score = world
    scores = {
        f"Some-Model-7B-{name}": score(blur(amount), reference=blur())
        for name, amount in (("Q4", 0.2), ("Q8", 0.05), ("Q3", 0.4), ("Q2", 0.6))
    }
    result = with_sizes(cb.evaluate(scores, by="topic"), 73_000_000, 100_000_000, 60_000_000, 50_000_000)
    times = result.ranking[1].value.mean / result.ranking[0].value.mean
    assert (
        answer(result)
        == f"Some-Model-7B-Q8 is closest to reference. Some-Model-7B-Q4 is 27% smaller than Some-Model-7B-Q8, "
        f"at {times:.0f} times the KL."
    )
    assert fits(repr(result)) and "worse" not in repr(result) and "--max-kl" in repr(result)
    assert not re.search(r"under kl, [^.]*worse", " ".join(result.to_text(details=True).split()))
    assert compose_screen(result).plot.arguments == {"kind": "size"} and cb.plot("size", result).axes[0].texts


@pytest.mark.parametrize("base_is_a_source", [False, True])
def test_a_model_that_beats_its_reference_is_judged_by_its_loss(world, base_is_a_source):
    blur, score = world
    base, tuned = blur(0.3, sums=2), blur(0.3, sums=0)
    models = {"reference": score(base, reference=base)} if base_is_a_source else {}
    result = cb.evaluate(models | {"tuned": score(tuned, reference=base)}, by="topic")
    assert (
        answer(result)
        == "tuned is better than reference in log loss. It gains most on sums, and no topic is shown to be worse."
    )
    change = score(base).logprob.mean() - score(tuned).logprob.mean()
    assert result.models["tuned"].reference.loss_change.mean == pytest.approx(change)
    (row,) = re.findall(r"^ log loss +(\S+) +(\S+)", repr(result), re.MULTILINE)
    assert list(map(float, row)) == pytest.approx(
        [-score(base).logprob.mean(), -score(tuned).logprob.mean()], abs=0.006
    )
    assert fits(repr(result)) and "KL from reference" in repr(result)


def test_a_trade_off_between_slices_is_the_answer(world):
    blur, score = world
    models = {"base": score(blur(sums=2)), "tuned": score(blur(prose=1.4, code=1.3))}
    trade_off = (
        "There is a trade-off: tuned is better than base on sums, and worse on (prose and code|code and prose)\\."
    )
    assert re.fullmatch(
        trade_off + " Over all the data, neither is shown to be better.", answer(cb.evaluate(models, by="topic"))
    )
    several = cb.evaluate({"a": score(blur(sums=1.5)), "b": score(blur(1.5, sums=0)), "c": score(blur(2))}, by="topic")
    assert answer(several) == "a is the best of the 3 in log loss. There is a trade-off: b is better than a on sums."


@pytest.mark.parametrize("count", [4, 5])
def test_a_table_of_slices_says_when_it_leaves_models_out(world, count):
    blur, score = world
    result = cb.evaluate({f"m{n}": score(blur(0.2 * n)) for n in range(count)}, by="topic")
    for text in (result.to_text(), result.to_markdown()):
        assert ("The first 4 of" in text) == (count == 5)


def test_a_language_models_change_is_one_of_perplexity(rng):
    table, texts = rng.normal(size=(128, 128)), ["".join(rng.choice(list("abcdefgh"), 40)) for _ in range(30)]
    tuned = table + 0.5 * np.isin(np.arange(128), list(b"abcdefgh"))
    result = cb.evaluate({"base": cb.score(lookup(table), texts), "tuned": cb.score(lookup(tuned), texts)})
    (said,) = re.findall(r"^tuned is better than base: its perplexity is ([\d.]+)% lower \(", answer(result))
    ratio = result.models["tuned"].perplexity.mean / result.models["base"].perplexity.mean
    assert float(said) == pytest.approx(100 * (1 - ratio), abs=0.06) and "1,200 tokens in 30 documents" in repr(result)


def test_a_classifier_has_rows_and_accuracy_and_no_perplexity(rng):
    q, labels = classifier(rng, scale=2)
    text = " ".join(repr(cb.evaluate(cb.from_probabilities(q, labels))).split())
    (share,) = re.findall(r"^model is overconfident. Recalibrating should lower its log loss by about (\d+)%", text)
    rows = np.arange(len(q))
    true_gain = 1 - np.log(softmax(np.log(q) / 2, axis=1)[rows, labels]).mean() / np.log(q[rows, labels]).mean()
    assert int(share) / 100 == pytest.approx(true_gain, abs=0.04) and "3,000 rows" in text and "accuracy" in text
    assert not re.search("perplexity|document|loglog|linear", text)


def test_a_few_zeros_do_not_hide_the_other_rows(rng):
    q, labels = classifier(rng, scale=2)
    q[:3] = np.eye(5)[(labels[:3] + 1) % 5]
    result = cb.evaluate(cb.from_probabilities(q, labels))
    assert (
        answer(result) == "model gives probability 0 to 3 of 3,000 rows, so its log loss is infinite. "
        "On the others it is overconfident."
    )
    rest = only(result).loss_without_zeros
    assert rest.mean == pytest.approx(-np.log(q[np.arange(3000), labels][3:]).mean()) and write_estimate(rest) in repr(
        result
    )


def test_where_the_data_cannot_tell_it_says_so_and_how_much_would(rng):
    base = rng.uniform(2, 4, 50)
    noise = np.tile([0.3, -0.29], 25)
    result = cb.evaluate({"a": cb.Scores(-base), "b": cb.Scores(-base - noise - 0.03)})
    assert answer(result) == "The data cannot tell whether b is better or worse than a in log loss."
    assert re.search(r"Next: about [\d,]+ more observations would separate them", repr(result))


def test_models_that_cannot_be_ranked_keep_their_order_and_get_no_gap(cli):
    paths = []
    for name, logprob in (("c", -3.0), ("a", -1.0), ("b", -2.0)):
        content = [{"token": "x", "logprob": logprob - n / 10, "top_logprobs": []} for n in range(3)]
        paths.append(Path(f"{name}.jsonl"))
        paths[-1].write_text(
            "\n".join(json.dumps({"id": str(n), "choices": [{"logprobs": {"content": content}}]}) for n in range(30))
        )
    out = cli("evaluate", *paths).out
    assert out.startswith("No model is shown to be the best") and "behind" not in out and "not quality" in out
    assert re.findall(r"^ (\w) ", out, re.MULTILINE) == ["c", "a", "b"]
    assert "best first" not in cli("evaluate", *paths, "--details").out


def test_a_grave_note_always_shows_and_the_others_are_counted(rng):
    result = cb.evaluate(cb.Scores(-rng.random(100)))
    caveats = [
        cb.Caveat(f"{importance} {n}.", importance) for importance in ("low", "medium", "high") for n in range(4)
    ]
    for given_, shown in (
        (caveats, [f"high {n}." for n in range(4)]),
        (caveats[:9], ["high 0.", "medium 0.", "medium 1."]),
    ):
        text = repr(replace(result, caveats=tuple(given_)))
        assert re.findall("Note: (.*)", text) == shown and f"{len(given_) - len(shown)} more notes: --details" in text


def test_each_rated_note_is_one_that_the_code_gives():
    source = "".join(
        path.read_text("utf-8") for path in Path(cb.__file__).parent.rglob("*.py") if path.name != "caveats.py"
    )
    assert [start for start in (*MINOR_NOTES, *MAJOR_NOTES) if start not in source] == []


def test_every_view_of_a_loaded_result_is_that_of_the_original(world, tmp_path):
    blur, score = world
    base = blur(0.3, sums=2)
    models = {"old": score(base, reference=base), "new": score(1.5 * blur(), reference=base)}
    result = cb.evaluate(models, by="topic", metrics="total-variation")
    result.report(tmp_path / "result.json")
    loaded = cb.load(tmp_path / "result.json")
    assert loaded.to_dict() == result.to_dict() and loaded.to_text(details=True) == result.to_text(details=True)
    assert (loaded.to_markdown(), loaded.to_csv()) == (result.to_markdown(), result.to_csv())
    for view in (" ".join(repr(loaded).split()), loaded.to_markdown(), html.unescape(loaded._repr_html_())):
        assert answer(result) in view
    for _ in range(2):  # Its own report is replaced without force.
        loaded.report(tmp_path / "result.md")


@pytest.mark.parametrize("release", ["68b900e", "5a84ff0"])
def test_a_result_of_each_release_loads_whole(release, tmp_path):
    path = FIXTURES / f"saved/result-{release}.json"
    saved, loaded = json.loads(path.read_text()), cb.load(path)

    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], value) for key, value in old.items())
        return all(holds(*pair) for pair in zip(new, old, strict=True)) if isinstance(old, list) else new == old

    assert holds(loaded.to_dict(), saved) and answer(loaded).startswith("true is better than sharp in log loss.")
    for ending in ("html", "md", "tex", "csv"):
        loaded.report(tmp_path / f"r.{ending}")


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:-50], lambda text: text.replace('"observations": 600', '"observations": "x"'), lambda _: "{}"],
)
def test_a_damaged_result_is_refused(damage, tmp_path):
    (tmp_path / "r.json").write_text(damage((FIXTURES / "saved/result-5a84ff0.json").read_text()))
    with pytest.raises(cb.CalibrantError, match=r"r\.json"):
        cb.load(tmp_path / "r.json")


@given(st.floats(-1e5, 1e5), st.floats(1e-5, 1e3), st.floats(0.2, 5), st.booleans())
def test_a_written_interval_is_within_a_fifth_of_its_width_of_the_true_one(mean, width, skew, signed):
    low, high = mean - width, mean + skew * width
    text = write_estimate(cb.Estimate(mean, low, high), signed=signed)
    first, *rest = (float(number.replace(",", "")) for number in re.findall(r"[-+]?\d(?:[\d.e+-]|,\d)*", text))
    ends = (first - rest[0], first + rest[0]) if "±" in text else rest
    assert ends == pytest.approx([low, high], abs=(high - low) / 5)


def test_long_names_are_shortened_and_no_figure_is_cut(world):
    blur, score = world
    names = [f"bert_base_uncased_lr{n}e-5_ep3_seed0" for n in range(1, 5)]
    for count in (2, 4):
        result = cb.evaluate({name: score(blur(n / 2)) for n, name in enumerate(names[:count])}, by="topic")
        text = repr(result)
        assert (
            fits(text)
            and "…lr2e…" in text
            and names[1] in result.to_markdown().partition("<details>")[0].replace("\\", "")
        )
        for part in result.slices:
            (row,) = re.findall(rf"^ {part.value} +800 +(.*)", text, re.MULTILINE)
            assert float(row.split()[0]) == pytest.approx(part.models[names[0]].losses["log"].raw.mean, abs=0.006)


def test_a_finite_loss_keeps_its_digits_beside_an_infinite_one(rng):
    losses = rng.uniform(0.5, 1.2, 50)
    text = repr(cb.evaluate({"a": cb.Scores(-losses), "b": cb.Scores(-np.append(losses[1:], np.inf))}))
    assert re.search(rf"log loss +{losses.mean():.3f} +inf", text)


def test_rounding_to_float32_wins_nothing(rng):
    q, labels = classifier(rng)
    result = cb.evaluate({"a": cb.from_probabilities(q, labels), "b": cb.from_probabilities(q.astype("f4"), labels)})
    assert not any(pair.winner or pair.documents_to_separate for pair in result.comparisons if pair.basis == "raw")


def test_a_model_that_some_other_beats_could_not_be_best(rng):
    base = rng.uniform(2, 4, 40)
    losses = {"old": base, "steady": base - 0.1 + rng.normal(0, 0.01, 40), "wild": base - 0.12 + np.tile([1, -1], 20)}
    result = cb.evaluate({name: cb.Scores(-values) for name, values in losses.items()})
    assert answer(result) == "The data cannot tell which of wild and steady is best in log loss."


@pytest.mark.parametrize(("smallest", "passed"), [("mid", (True, True, False)), (None, (False,) * 3)])
def test_the_smallest_within_a_limit_is_named_though_others_fail(world, smallest, passed):
    blur, score = world
    amounts = {"fine": 0.05, "mid": 0.2, "coarse": 0.6}
    result = cb.evaluate({name: score(blur(amount), reference=blur()) for name, amount in amounts.items()})
    checks = tuple(cb.Check("max-kl", name, outcome, "why") for name, outcome in zip(amounts, passed, strict=True))
    gated = replace(with_sizes(result, 3, 2, 1), gate=cb.Gate(False, checks, smallest))
    assert answer(gated).startswith("mid is the smallest model" if smallest else "No model is shown to be within")
    assert gated.to_markdown().index("Gate not passed") < gated.to_markdown().index("shown to be within")
