"""Calls whose results are pinned. Each runs in an empty folder, and has the tolerance that its arithmetic allows."""

import csv
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from pins import FLOAT32, FLOAT64, MIXED, RELEASE, run, without_checksums
from released_inputs import (
    Sampler,
    draws,
    logits,
    noisy,
    table,
    texts,
    tiny,
    words,
    write,
    write_documents,
    write_tables,
    zipf,
)

import calibrant as cb
from calibrant import theory

CASES = {}
LOCAL = (
    "log",
    "log-power:0.5",
    "loglog",
    "shifted-loglog",
    "squared-log",
    "linear",
    "root",
    "inverse-sqrt",
    "box-cox:0.7",
)
NON_LOCAL = ("quadratic", "inverse-root", "power:0.3")


def case(tolerance=FLOAT64):
    def add(function):
        CASES[function.__name__] = function, tolerance
        return function

    return add


def truth_and_sharp(outcomes, **options):
    return {
        "truth": cb.score(table(), outcomes, **options),
        "sharp": cb.score(table(exponent=1.4), outcomes, **options),
    }


def true_and_noisy(values, targets, **options):
    return {
        "true": cb.from_logits(values, targets, **options),
        "noisy": cb.from_logits(noisy(values), targets, **options),
    }


def spectrum_of(model):
    spectrum = model.spectrum()
    step = len(spectrum.mass) // 20 + 1
    return {name: getattr(spectrum, name)[::step] for name in ("logprob", "mass", "log_count")}


# Models of whole outcomes


@case()
def known_target():
    return cb.evaluate(truth_and_sharp(np.arange(300), probs=zipf(300)), losses=LOCAL)


@case()
def known_target_not_normalised():
    return cb.evaluate(cb.score(table(), np.arange(300), probs=zipf(300) * 0.9))


@case()
def counted_draws():
    return cb.evaluate(truth_and_sharp(np.arange(300), counts=np.bincount(draws(200_000), minlength=300)))


@case()
def plain_draws():
    models = truth_and_sharp(draws(3000)) | {"flat": cb.score(table(exponent=0.3), draws(3000))}
    return cb.evaluate(models, confidence=0.9, buckets=8, tolerance=0.25)


@case()
def draws_with_documents():
    return cb.evaluate(truth_and_sharp(draws(3000), documents=[f"page {row // 100}" for row in range(3000)]))


@case()
def draws_with_many_documents():
    return cb.evaluate(truth_and_sharp(draws(3000), documents=np.arange(3000) // 10))


@case()
def rows_paired_by_id():
    rng = np.random.default_rng(0)
    values, order = -rng.exponential(size=80), rng.permutation(80)
    worse = values[order] - rng.exponential(0.2, 80)
    return {
        "paired": cb.evaluate({"a": cb.Scores(values, ids=range(80)), "b": cb.Scores(worse, ids=order)}),
        "repeated": cb.evaluate(cb.Scores(values, ids=np.arange(80) // 2)),
    }


@case()
def sampled_spectrum():
    ngram = cb.NGram.fit(words(300), order=2)
    return {
        "own": cb.evaluate(cb.score(Sampler(table()), draws(2000), samples=4000, rng=3)),
        "tempered": cb.evaluate(cb.score(ngram, words(500, seed=1), samples=3000)),
    }


@case()
def unbounded_ngram():
    models = {f"order {order}": cb.NGram.fit(words(300), order=order) for order in (1, 2)}
    return {
        "evaluation": cb.evaluate({name: cb.score(model, words(800, seed=1)) for name, model in models.items()}),
        "spectrum": spectrum_of(models["order 2"]),
    }


@case()
def non_local_losses_of_tables():
    return cb.evaluate(truth_and_sharp(draws(1000)), losses=NON_LOCAL)


@case(MIXED)
def non_local_losses_of_logits():
    values, targets, documents = logits()
    return cb.evaluate(true_and_noisy(values, targets, documents=documents, losses=NON_LOCAL), losses=NON_LOCAL)


@case(MIXED)
def own_losses():
    losses = [
        cb.Loss("cube-root", lambda logprob: -np.exp(logprob / 3)),
        cb.Loss("fifth-root", lambda logprob: -np.exp(logprob / 5), lambda logprob: -np.exp(logprob / 5) / 5),
    ]
    return {
        "evaluation": cb.evaluate(truth_and_sharp(draws(2000)), losses=losses),
        "derivatives": [loss.derivative(np.array([-0.1, -3.0])) for loss in losses],
    }


@case()
def built_in_losses():
    logprob = np.array([-1e-9, -0.3, -4.0, -60.0])
    return {name: [cb.loss(name)(logprob), cb.loss(name).derivative(logprob), cb.loss(name).name] for name in LOCAL}


@case()
def zero_probabilities():
    return cb.evaluate({"whole": cb.score(table(), draws(1000)), "cut": cb.score(table(250), draws(1000))})


@case()
def different_tokenizers():
    rng = np.random.default_rng(0)
    coarse = cb.Scores(-rng.uniform(3, 4, 100), documents=np.arange(100) // 5, nbytes=[4] * 100)
    fine = cb.Scores(-rng.uniform(2, 3, 200), documents=np.arange(200) // 10, nbytes=[2] * 200)
    return cb.evaluate({"coarse": coarse, "fine": fine})


# Conditional models


@case(MIXED)
def logits_with_documents():
    values, targets, documents = logits()
    return cb.evaluate(true_and_noisy(values, targets, documents=documents))


@case()
def logits_without_a_spectrum():
    values, targets, documents = logits()
    scores = true_and_noisy(values, targets, documents=documents, spectrum=False)
    return {"logprob": scores["true"].logprob[:40], "evaluation": cb.evaluate(scores)}


@case(MIXED)
def logits_without_documents():
    values, targets, _ = logits()
    return cb.evaluate(true_and_noisy(values, targets))


@case(MIXED)
def logits_with_many_documents():
    values, targets, documents = logits(documents=200, length=8)
    return cb.evaluate(true_and_noisy(values, targets, documents=documents))


@case(MIXED)
def logits_in_batches():
    values, targets, documents = logits(documents=200, length=8)
    values, parts = noisy(values), np.array_split(np.arange(len(targets)), 5)
    batches = [cb.from_logits(values[rows], targets[rows], documents=documents[rows]) for rows in parts]
    return {
        "streamed": cb.evaluate(iter(batches)),
        "joined": cb.evaluate(cb.Scores.concat(batches)),
        "without documents": cb.evaluate(cb.from_logits(values[rows], targets[rows]) for rows in parts),
    }


@case(MIXED)
def masked_logits():
    values, targets, _ = logits()
    values, targets = values[:600].reshape(12, 50, 25), targets[:600].reshape(12, 50)
    values[:, ::2, 20:] = -np.inf
    impossible = targets.copy()
    targets[:, ::2][targets[:, ::2] >= 20] = -100
    return {
        "ignored": cb.evaluate(cb.from_logits(values, targets, documents=list("abcdefghijkl"))),
        "impossible": cb.evaluate(cb.from_logits(values, impossible, documents=np.arange(12))),
    }


@case(FLOAT32)
def float32_logits():
    values, targets, documents = logits()
    return cb.evaluate(cb.from_logits(noisy(values).astype(np.float32), targets, documents=documents))


@case(MIXED)
def class_probabilities():
    values, targets, _ = logits(vocabulary=4)
    classes, weights = np.array(["ant", "bee", "cat", "dog"]), np.exp(2 * values)
    return cb.evaluate(
        cb.from_probabilities(weights / weights.sum(1, keepdims=True), classes[targets], classes=classes)
    )


# Verdicts that are withheld. The command line's cases have those for censored values and for a model's own output.


@case()
def too_few_documents():
    return [cb.evaluate(truth_and_sharp(draws(200), documents=np.arange(200) % count)) for count in (1, 4)]


@case()
def both_losses_infinite():
    return cb.evaluate({name: cb.score(table(size), draws(300)) for name, size in (("a", 100), ("b", 150))})


@case()
def no_spectrum():
    return cb.evaluate(truth_and_sharp(draws(300), spectrum=False))


@case()
def improper_loss():
    loss = cb.Loss("inverse-square", lambda logprob: np.exp(-2 * logprob))
    return cb.evaluate(truth_and_sharp(draws(300)), losses=loss)


@case(MIXED)
def unstable_loglog():
    values, targets, documents = logits()
    return cb.evaluate(true_and_noisy(values, targets, documents=documents), losses="loglog")


@case()
def bucket_that_samples_miss():
    steep = Sampler(table(exponent=4.0))
    return cb.evaluate({"truth": cb.score(table(), draws(2000)), "steep": cb.score(steep, draws(2000), samples=128)})


@case()
def better_only_after_recalibration():
    blurred = cb.Table(np.arange(300), np.exp(noisy(np.log(zipf(300)), 0.5)))
    models = {"flat": table(exponent=0.2), "blurred": blurred}
    return cb.evaluate({name: cb.score(model, draws(20_000)) for name, model in models.items()})


@case()
def lead_that_depends_on_the_buckets():
    blurred = cb.Table(np.arange(300), np.exp(noisy(np.log(zipf(300)), 0.2)))
    models = {"truth": table(), "blurred": blurred}
    scores = {name: cb.score(model, np.arange(300), probs=zipf(300)) for name, model in models.items()}
    return cb.evaluate(scores, buckets=4)


# Calibrating and fitting


def calibrated(model, held_out, **options):
    return {
        "repr": repr(model),
        "certificate": model.certificate,
        "repair": model.repair,
        "log_prob": model.log_prob(held_out[:20]),
        "sample": model.sample(20, rng=1),
        "evaluation": cb.evaluate(cb.score(model, held_out, **options)),
    }


@case()
def calibrated_listed():
    sharp, counts = table(exponent=1.4), np.bincount(draws(400_000), minlength=300)
    made = {
        "default": cb.calibrate(sharp, draws(5000)),
        "buckets": cb.calibrate(sharp, np.arange(300), counts=counts, buckets=6, delta=0.01),
        "alphas": cb.calibrate(sharp, np.arange(300), counts=counts, alpha1=0.2, alpha2=0.2),
        "known": cb.calibrate(sharp, np.arange(300), probs=zipf(300), buckets=10),
    }
    return {name: calibrated(model, draws(1000, seed=1)) for name, model in made.items()}


@case()
def calibrated_counted():
    model = cb.calibrate(cb.NGram.fit(words(300), order=2), words(3000, seed=1), max_length=8)
    return calibrated(model, words(500, seed=2)) | {"spectrum": spectrum_of(model)}


@case()
def calibrated_sampled():
    model = cb.calibrate(Sampler(table(exponent=1.2)), draws(5000), domain_size=300, samples=20_000, rng=2)
    return calibrated(model, draws(500, seed=1), samples=2000) | {"repr": None}  # it shows the sampler's address


@case()
def calibrated_unbounded():
    model = cb.calibrate(cb.NGram.fit(words(300), order=2), words(3000, seed=1), samples=10_000)
    return calibrated(model, words(500, seed=2), samples=2000)


@case()
def calibrated_by_the_paper():
    model = cb.calibrate(table(exponent=1.4), np.arange(300), probs=zipf(300), alpha1=0.3, alpha2=0.3, method="paper")
    return calibrated(model, draws(1000, seed=1))


@case(FLOAT32)
def logit_maps():
    values, targets, _ = logits()
    values = 1.5 * noisy(values, 0.5)
    maps = {
        "default": cb.LogitMap.fit(values, targets),
        "temperature": cb.LogitMap.fit(values, targets, temperature_only=True, rng=1),
        "tail": cb.LogitMap.fit([(values[:400], targets[:400]), (values[400:], targets[400:])], below=0.01),
    }
    return {name: {"map": mapping, "applied": mapping(values[0])} for name, mapping in maps.items()}


def fitted(model, held_out):
    return {
        "repr": repr(model),
        "report": model.fit_report,
        "log_prob": model.log_prob(held_out),
        "sample": model.sample(10, rng=0),
    }


@case()
def ngram_fits():
    data, held_out = words(200), [*words(10, seed=1), "", "unseen 🦆"]
    models = {
        "default": cb.NGram.fit(data),
        "unsmoothed": cb.NGram.fit(data, order=2, smoothing=0),
        "weighted": cb.NGram.fit(data, zipf(200), order=4, alpha=0.5, smoothing=0.3),
        "shifted-loglog": cb.NGram.fit(data, loss="shifted-loglog"),
        "box-cox": cb.NGram.fit(data, order=2, loss="box-cox:0.3", iterations=5),
    }
    return {name: fitted(model, held_out) for name, model in models.items()} | {
        "words": fitted(cb.NGram.fit(texts(50), order=2, unit="word"), texts(5, seed=1)),
        "tempered": models["default"].tempered(1.5).log_prob(held_out),
    }


@case(MIXED)
def ngram_fit_recalibrated():
    """No two of these strings tie. Under a bigram some do, and then the last digit steers the descent."""
    weights = np.random.default_rng(0).uniform(1, 3, 300)
    model = cb.NGram.fit(words(300), weights, order=3, loss="shifted-loglog", recalibrated=True, iterations=8)
    return fitted(model, words(10, seed=1))


@case()
def own_fitter():
    model, report = cb.fit(cb.Table, list("abcd"), [9, 5, 3, 2], loss="box-cox:0.5")
    return {"log_prob": model.log_prob(list("abcd")), "report": report}


@case()
def tables():
    models = {
        "integers": table(),
        "strings": cb.Table(words(40), np.arange(1, 41)),
        "tuples": cb.Table([(1, 2), (3,), (1, 2), ()], [1, 2, 3, 1]),
    }
    return {
        name: {
            "repr": repr(model),
            "outcomes": model.outcomes[:10],
            "log_prob": model.log_prob(model.outcomes[:10]),
            "sample": model.sample(15, rng=4),
            "spectrum": spectrum_of(model),
        }
        for name, model in models.items()
    }


# Theory


@case()
def theory_of_distributions():
    p, q = [0.43, 0.31, 0.17, 0.09], [0.37, 0.37, 0.21, 0.05]
    entropy, gradient = (lambda x: 0.5 - x @ x / 2), (lambda x: -x)
    return {
        "gaps": {name: [theory.expected_loss(name, p, q), theory.gap(name, p, q)] for name in LOCAL + NON_LOCAL},
        "distances": [theory.kl_divergence(p, q), theory.l1_distance(p, q)],
        "bregman": theory.bregman_divergence(entropy, p, q, gradient),
        "proper": theory.proper_loss(entropy, gradient)(q),
        "coarsen": theory.coarsen(p, [[0, 1], [2, 3]]),
        "level_sets": theory.level_sets(q),
        "is_calibrated": [theory.is_calibrated(p, q), theory.is_calibrated(p, q, 0.5, 0.5)],
        "smallest_alphas": theory.smallest_alphas(p, q),
        "calibrated_distributions": list(theory.calibrated_distributions([0.6, 0.3, 0.1])),
    }


@case(MIXED)
def theory_bounds():
    return {
        name: [
            theory.concentration(name, 50_000, 10**6, alpha1=0.01, max_probability=0.1),
            theory.sample_properness(name, 50_000, 0.5, 10**8),
            theory.strong_properness(name, 50257**1024, 0.5),
            theory.strong_properness(name, 1000, 0.5, alpha1=0.001, alpha2=0.001, form="paper"),
            theory.samples_for_precision(name, 1000, 0.5, floor=0.1),
            theory.samples_for_distance(name, 1000, 0.5),
        ]
        for name in ("log", "loglog", "shifted-loglog", "linear", "quadratic")
    } | {
        "paper": theory.paper_calibration_samples(100, 0.3, 0.3),
        "constant": theory.strong_properness_constant("inverse-root", 1000),
        "checks": [theory.check_loss(name, 1000) for name in ("log", "linear")],
    }


# Views


def cell(text):
    try:
        return float(text)
    except ValueError:
        return text


def views(result):
    return {
        "repr": (result.to_text(details=True) if hasattr(result, "to_text") else repr(result)).splitlines(),
        "markdown": result.to_markdown().splitlines(),
        "latex": result.to_latex().splitlines(),
        "csv": [list(map(cell, row)) for row in csv.reader(io.StringIO(result.to_csv()))],
    }


@case(MIXED)
def text_views():
    return {
        "tables": views(plain_draws()),
        "documents": views(logits_with_documents()),
        "zeros": views(zero_probabilities()),
        "tokenizers": views(different_tokenizers()),
        "certified": views(cb.evaluate(cb.score(cb.calibrate(table(exponent=1.4), draws(5000)), draws(900, seed=1)))),
        "scores": [repr(cb.Scores([-1.0])), repr(cb.score(table(), [1, 2]))],
    }


# torch


@case()
def torch_losses():
    torch = pytest.importorskip("torch")
    pytest.importorskip("torchmetrics")
    from calibrant.torch import LocalLoss, local_loss, logprob_loss

    values, targets, _ = logits(vocabulary=4)
    values = torch.tensor(values[:6].reshape(2, 3, 4)).transpose(1, 2).requires_grad_()
    targets = torch.tensor(targets[:6].reshape(2, 3))
    targets[1, 2] = -100

    def with_gradient(loss):
        return {"loss": loss.tolist(), "gradient": torch.autograd.grad(loss.sum(), values)[0].tolist()}

    options = {
        "weight": {"weight": torch.tensor([1.0, 2.0, 0.5, 3.0], dtype=torch.float64)},
        "sum": {"reduction": "sum"},
        "none": {"reduction": "none"},
        "sequence": {"per": "sequence"},
        "log_share": {"log_share": 0.3},
    }
    warming = LocalLoss("linear", warmup_steps=3)
    logprob = values.log_softmax(1)[:, 0]
    return {
        "losses": {name: with_gradient(local_loss(values, targets, name)) for name in (*LOCAL, "dft")},
        "options": {name: with_gradient(local_loss(values, targets, "root", **own)) for name, own in options.items()},
        "warm-up": [warming(values, targets).item() for _ in range(5)],
        "logprob": with_gradient(logprob_loss(logprob, "shifted-loglog", mask=targets >= 0, per="sequence")),
    }


@case(MIXED)
def audit_metric():
    torch = pytest.importorskip("torch")
    pytest.importorskip("torchmetrics")
    from calibrant.torch import AuditMetric

    values, targets, _ = logits(documents=30)
    values, targets = torch.tensor(noisy(values)[:900]).view(3, 10, 30, 25), torch.tensor(targets[:900]).view(3, 10, 30)
    targets[:, ::3, 20:] = -100
    metric = AuditMetric()
    for batch in zip(values, targets, strict=True):
        metric.update(*batch)
    result = metric.evaluation().to_dict()
    # How the metric labels a sequence is not pinned.
    for bucket in result["models"]["model"]["calibration"]["buckets"]:
        for row in bucket["documents"] + bucket["excerpts"]:
            del row["document"]
    return {"computed": {name: value.item() for name, value in metric.compute().items()}, "evaluation": result}


# Language models


def language_model(**options):
    name = tiny()
    from calibrant.hf import LanguageModel

    return LanguageModel(name, **options)


def scored(model, lines, **options):
    scores = cb.score(model, lines, **options)
    return {"logprob": scores.logprob[:60], "evaluation": cb.evaluate(scores)}


@case(FLOAT32)
def language_model_by_default():
    model = language_model()
    return scored(model, [*texts(25, longest=45), ""]) | {"repr": repr(model), "map": model.logit_map}


@case(MIXED)
def language_model_options():
    options = {
        "windows": {"window": 8, "stride": 3, "batch_size": 5},
        "temperature": {"temperature": 1.7},
        "no start token": {"start_token": None, "window": 8},
        "own start token": {"start_token": "<unknown>"},
    }
    return {name: scored(language_model(dtype="float64", **own), texts(12)) for name, own in options.items()}


@case(MIXED)
def language_models_compared():
    losses, documents = ("log", "linear", "quadratic"), [f"page {row // 2}" for row in range(30)]
    models = {name: language_model(dtype="float64", temperature=value) for name, value in (("cold", 1), ("warm", 3))}
    scores = {name: cb.score(model, texts(30), documents=documents, losses=losses) for name, model in models.items()}
    return cb.evaluate(scores, losses=losses)


@case(FLOAT32)
def first_tokens():
    model = language_model(dtype="float64").first_tokens(3)
    samples = model.sample(12, rng=0)
    return scored(model, texts(60), samples=256) | {
        "repr": repr(model),
        "samples": samples,
        "log_prob": model.log_prob(samples),
    }


@case(FLOAT32)
def language_model_calibrated():
    model, found = language_model(dtype="float64"), {}
    for method in ("default", "temperature"):
        made = cb.calibrate(model, texts(30), method=method)
        scores = cb.score(made, texts(8, seed=1), spectrum=False)
        found[method] = {"map": made.logit_map, "logprob": scores.logprob[:30], "evaluation": cb.evaluate(scores)}
    return found


# The command line


def run_all(*commands):
    return {command: run(command) for command in commands}


def run_on_tables(*commands):
    """For tables and n-grams that are made on the spot."""
    return without_checksums(run_all(*commands))


def write_logits():
    values, targets, documents = logits()
    np.savez("true.npz", logits=values, targets=targets, documents=documents)
    np.savez("noisy.npz", logits=noisy(values), targets=targets, documents=documents)


def write_score_files():
    rng = np.random.default_rng(0)
    first = rng.exponential(size=200)
    for name, values in (
        ("a", first),
        ("b", first + rng.exponential(0.3, 200)),
        ("c", first * rng.gamma(50, 0.02, 200)),
    ):
        write(f"{name}.csv", ["doc_id,nll,extra", *(f"{row // 8},{value:.6f},x" for row, value in enumerate(values))])


@case(MIXED)
def cli_sample_formats():
    names = [Path(shutil.copy(path, ".")).name for path in sorted((RELEASE.parent / "formats").iterdir())]
    return run_all(
        *(f"evaluate {name} --json" for name in names),
        "evaluate lm_eval_multiple_choice.jsonl --renormalise --json",
        "evaluate a=openai_chat.json b=openai_chat.json --json",
        "evaluate a=openai_chat_sentinel.json b=openai_chat_sentinel.json --json",
        "evaluate a=openai_batch.jsonl b=openai_batch.jsonl --json",
    )


@case(MIXED)
def cli_score_files():
    write_score_files()
    write_logits()
    write("german.csv", ["Run 7", "Word;Value", "null;-0,5", "NA;-2,5", "x;-1,25"])
    return run_all(
        "evaluate a.csv other=b.csv c.csv --json",
        "evaluate '[ab].csv' --loss root --confidence 0.8 --json",
        "evaluate german.csv --column Value --values logprob --log-base 2 --json",
        "evaluate true.npz noisy.npz --loss log --loss quadratic --buckets 8 --tolerance 0.2 --json",
        "evaluate true.npz noisy.npz",
    )


@case()
def cli_models_with_data():
    write_tables()
    write_documents("pages.jsonl", Path("draws.txt").read_text("utf-8").split(), 25)
    files = ("draws.txt", "counts.csv", "probs.csv", "pages.jsonl")
    return run_on_tables(*(f"evaluate truth.csv sharp.csv --data {name} --json" for name in files))


@case()
def cli_until_settled():
    write_tables()
    return run_on_tables(
        "evaluate truth.csv sharp.csv --data draws.txt --until-settled --json",
        "evaluate truth.csv probs.csv --data draws.txt --until-settled --margin 0.01 --seed 3 --loss log --json",
    )


@case()
def cli_reports():
    write_score_files()
    found = run("evaluate a.csv b.csv --report r.md --report r.tex --report r.json")
    report = json.loads(Path("r.json").read_text("utf-8"))
    # The command is that of the process, which here is the test runner.
    report["settings"]["command"] = report["settings"]["command"].split()[0]
    # What says how each source was read is an addition.
    added = r"\n## Sources\n\n(- .*\n)+|% Read .*\n"
    texts = {name: re.sub(added, "", Path(name).read_text("utf-8")).splitlines() for name in ("r.md", "r.tex")}
    return found | {"r.json": report} | texts


@case()
def cli_gates():
    write_tables()
    write_score_files()
    shutil.copy(RELEASE.parent / "formats/openai_chat_sentinel.json", "censored.json")
    found = run_all(
        "evaluate a.csv b.csv --fail-if-worse 0.1",
        "evaluate a.csv b.csv --fail-if-worse 1",
        "evaluate b.csv a.csv --fail-if-worse 0",
        "evaluate a.csv --fail-if-worse 0",
        "evaluate a=censored.json b=censored.json --fail-if-worse 0",
        "evaluate a.csv --fail-if-miscalibrated",
        "evaluate sharp.csv --data counts.csv --fail-if-miscalibrated",
        "evaluate sharp.csv truth.csv --data counts.csv --fail-if-miscalibrated",
        "evaluate truth.csv sharp.csv --data counts.csv --fail-if-miscalibrated --fail-if-worse 0",
    )
    return {command: {"status": ran["status"], "stderr": ran["stderr"]} for command, ran in found.items()}


@case()
def cli_fit_calibrate_sample():
    write_tables()
    write("train.txt", words(300))
    write("valid.txt", words(2000, seed=1))
    write("lines.txt", texts(30))
    return run_on_tables(
        "fit train.txt -o default --json",
        "fit train.txt -o bigram --order 2 --loss shifted-loglog --smoothing 0.5 --iterations 6 --json",
        "fit truth.csv -o weighted --alpha 0.5",
        "fit lines.txt -o words --unit word --order 2 --json",
        "calibrate bigram --data valid.txt -o counted --max-length 8 --json",
        "calibrate bigram --data valid.txt -o sampled --samples 5000 --seed 2 --buckets 5 --delta 0.1 --json",
        "calibrate sharp.csv --data counts.csv -o listed",
        "calibrate sharp.csv --data probs.csv -o paper --method paper --alpha1 0.3 --alpha2 0.3 --json",
        *(f"sample {name} --seed 1 -n 8 --json" for name in ("default", "words", "counted", "sampled", "listed")),
        "sample truth.csv --seed 1",
        "evaluate counted bigram --data train.txt --json",
        "evaluate bigram --data train.txt --samples 2000 --json",
    )


@case(FLOAT32)
def cli_logit_map():
    write_logits()
    return run_all(
        "calibrate noisy.npz -o map --json",
        "calibrate noisy.npz -o temperature --method temperature --seed 1 --json",
    )


@case(MIXED)
def cli_evaluate_with_a_map():
    write_logits()
    cb.LogitMap((0.0, 2.0), (0.9, 0.7)).save("map")
    return run_all("evaluate noisy.npz noisy.npz,map=map --json")


@case(MIXED)
def cli_plan_and_losses():
    write_score_files()
    write_logits()
    return run_all(
        "plan --domain-size 50000 --precision 0.1 --json",
        "plan --domain-size 50257^1024 --distance 0.5 --delta 0.01 --loss log --loss linear --json",
        "plan --domain-size 1e3 --precision 0.5 --form paper --alpha1 0.01 --max-probability 0.1 --loss loglog --json",
        "plan --domain-size 50000 --precision 0.1",
        "plan a.csv c.csv --json",
        "plan true.npz noisy.npz --power 0.9 --difference 0.01 --json",
        "losses --json",
        "losses --loss root --domain-size 100 --distance 1 --precision 0.2 --alpha1 0.001 --json",
    )


@case(FLOAT32)
def cli_language_models():
    tiny()
    write("lines.txt", texts(12))
    write("many.txt", texts(60, seed=1, longest=8))
    return run_all(
        "evaluate hf:tiny --data lines.txt --json",
        "evaluate hf:tiny b=hf:tiny,temperature=2,window=8 --data lines.txt --dtype float64 --stride 2 --json",
        "evaluate hf:tiny --data lines.txt --dtype float64 --start-token none --batch-size 3 --device cpu --json",
        "evaluate hf:tiny --data many.txt --dtype float64 --first-tokens 2 --samples 128 --json",
        "evaluate hf:tiny b=hf:tiny,temperature=3 --data many.txt --dtype float64 --until-settled --json",
        "calibrate hf:tiny --data lines.txt -o mapped --method temperature --json",
    )
