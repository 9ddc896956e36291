import csv
import io
import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.special import softmax
from worlds import corpus, lookup, table, zipf

import calibrant as cb

NAMES = ["<script>alert(1)</script>", "$x^$", "[red]", "=1+1", "50% & _", "\x1b[31mred", "_hidden", "plain"]


@pytest.fixture(scope="module")
def hostile():
    logits, targets, documents = corpus(np.random.default_rng(0), vocabulary=8, length=300)
    models = {}
    for index, name in enumerate(NAMES):
        rows, labels = softmax(logits * (1 + index / 4), axis=1), np.array(NAMES, object)[targets]
        models[name] = cb.from_probabilities(rows, labels, classes=NAMES, documents=[f"<b>{n}" for n in documents])
    return cb.evaluate(models, losses=["log", "linear"])


@pytest.fixture(scope="module")
def diverging():
    """Models that are furthest from their reference after a hostile text."""
    rng = np.random.default_rng(0)
    true, texts = 3 * rng.normal(size=(128, 400)), [f"{n} <script>\x1b[1m$|" + "<b>" * n + "!" for n in range(25)]
    noise = rng.normal(size=true.shape) * np.where(np.arange(128) == ord("|"), 3, 0.2)[:, None]
    options = {"reference": lookup(true), "documents": [f"<b>{n}" for n in range(25)]}
    return cb.evaluate(
        {name: cb.score(lookup(true + k * noise), texts, **options) for k, name in enumerate(NAMES[:2], 1)}
    )


@contextmanager
def in_a_browser(path):
    """On a phone's screen, where nothing may run, be fetched or stick out."""
    browser_path = shutil.which("chromium")
    if browser_path is None and not os.environ.get("CI"):
        pytest.skip("chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    problems, requests = [], []
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=browser_path, args=quiet).new_page(
            viewport={"width": 390, "height": 800}
        )
        for event in ("console", "pageerror", "dialog"):
            page.on(event, problems.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(item => item.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390 and page.locator("script, b").count() == 0
        assert page.evaluate("[...document.querySelectorAll('.scroll')].every(e => e.scrollWidth <= e.clientWidth + 1)")
        yield page
    assert problems == [] and [url for url in requests if not url.startswith("data:")] == [path.as_uri()]


def test_the_page_in_a_browser(hostile, tmp_path):
    hostile.report(tmp_path / "report.html")
    with in_a_browser(tmp_path / "report.html") as page:
        assert f"{NAMES[0]} is the best of the 8" in page.inner_text(".answer")
        assert page.inner_text("h1") == "8 models compared" and "rows in 40 groups" in page.inner_text(".answer")
        assert page.locator(".ranking td:first-child").all_inner_texts()[:4] == NAMES[:4]
        drawn = page.evaluate("[...document.images].filter(image => image.naturalWidth > 0).length")
        assert drawn == page.locator("img").count() > 12 and page.locator(".excerpt span[title]").count() > 0
        assert all(name.replace("\x1b", "\\x1b") in page.inner_text("body") for name in NAMES)


def test_the_passages_that_diverge_most(diverging, tmp_path):
    diverging.report(tmp_path / "report.html")
    with in_a_browser(tmp_path / "report.html") as page:
        assert page.inner_text(".verdict dl").split()[:4] == ["kl", NAMES[0], "is", "nearer"]
        passages = page.locator(".divergences .quotation").all_inner_texts()
        assert len(passages) == 10 and all("<script>\\x1b[1m$|" in text and text.count("%") >= 6 for text in passages)
        assert "Audit against the reference" in page.inner_text("body")
    markdown = diverging.to_markdown(excerpts=True)
    views = diverging.to_text(details=True), diverging.to_latex(), markdown, diverging._repr_html_()
    assert "furthest from" not in diverging.to_markdown()
    assert not any("\x1b" in view for view in views) and "<script>" not in views[2] + views[3]
    assert all("furthest from" in view for view in views[::2])
    assert list(diverging.to_frame()["loss"][:3]) == ["kl", "total_variation", "top1_agreement"]


def test_gates_curves_slices_classes_and_repairs_in_a_browser(cli, rng):
    """Every name, value, class and path is markup."""
    logits, targets, documents = corpus(rng, vocabulary=3, length=200)
    classes, field, sources = ["<b>a", "<script>b", "@c #1 `"], "<b>topic", []
    for step, scale in ((1, 1.0), (2, 2.0), (3, 3.0)):
        with open(name := f"<b>step{step} <script>.csv", "w", newline="") as file:
            rows = zip(softmax(scale * logits + [0, 0, step - 1], axis=1).tolist(), targets, documents, strict=True)
            csv.writer(file).writerow([*classes, "label", "document", field])
            csv.writer(file).writerows([*row, classes[y], f"<b>{n}", NAMES[n % 2]] for row, y, n in rows)
        sources.append(name)
    flags = ["--by", field, "--by", "class", "--require-no-worse", "1%", "--report", "r.html", "--report", "r.md"]
    cli("evaluate", *sources, *flags, status=1)
    with in_a_browser(Path("r.html").resolve()) as page:
        assert "<b>step2 <script> is worse than <b>step1 <script>" in page.inner_text(".gate")
        assert page.locator(".gate.failed dd").first.inner_text().startswith("--require-no-worse")
        assert page.locator(".answer img").count() == 1
        assert page.locator(".ranking img").count() == 2 and page.evaluate(
            "[...document.images].every(i => i.naturalWidth)"
        )
        assert {f"By {field}", "Classes", "The documents that differ most"} <= set(page.locator("h2").all_inner_texts())
        cells = page.locator("td").all_inner_texts()
        assert NAMES[0] in cells and "'<script>b'" in cells and "none" not in cells
    prose = [line for line in Path("r.md").read_text().splitlines() if not line.startswith("    ")]
    assert not [line for line in prose if re.search(r"(?<!\\)<(?!/?details>|/?summary>)|@c|#1(?!\d)", line)]


def test_each_missing_winner_has_its_reason():
    found = cb.evaluate({"a": cb.Scores([-1, -2, -3] * 5), "b": cb.Scores([-2, -1, -3.1] * 5)})
    for view in (found.to_markdown(), found._repr_html_()):
        assert "none: the interval holds 0" in view and "none: a has no spectrum" in view


def test_rows_are_flagged_by_their_status_even_in_a_table_that_is_cut(rng):
    topics = np.repeat(np.arange(60), 50)
    baseline = -2 - rng.random(len(topics))
    shift = np.where(topics < 5, -0.5, np.where(topics >= 58, 0.5, 0))
    noise = np.tile([0.01, -0.01], len(topics) // 2)
    logprobs = {"a": baseline, "b": baseline + shift + noise}
    models = {name: cb.Scores(logprob, slices={"topic": topics}) for name, logprob in logprobs.items()}
    page = cb.evaluate(models, losses="log", by="topic")._repr_html_()
    flagged = re.findall(r'<tr class="flagged"><td[^>]*><span>(\w+)', page)
    assert sorted(flagged) == list("01234") and "21 more" in page


def test_markdown_folds_long_tables_and_quotes_no_excerpt_of_a_bucket(hostile, rng):
    excerpts = [bucket.excerpts for model in hostile.models.values() for bucket in model.calibration.buckets]
    assert any(excerpts) and "flagged buckets" not in hostile.to_markdown()
    scores = cb.Scores(-rng.random(3000), slices={"topic": np.arange(3000) % 60})
    unfolded, _, folded = cb.evaluate(scores, by="topic").to_markdown().partition("<details>")
    assert "| 55 more |" in unfolded and len(unfolded.splitlines()) < 24 and "<summary>By topic</summary>" in folded


def test_latex_has_every_model_and_no_sentence_in_a_cell(rng):
    logits, targets, documents = corpus(rng, vocabulary=8)
    models = {f"org/m{n}": cb.from_logits(logits * (1 + n / 50), targets, documents=documents) for n in range(11)}
    latex = cb.evaluate(models, losses="log").to_latex()
    assert latex.count(r"\caption{Audit of") == 11 and latex.count(" - org/m") == 55
    assert "& none &" in latex and "none:" not in latex


def test_text_stays_text_in_every_view(hostile):
    terminal, latex, markdown = hostile.to_text(details=True), hostile.to_latex(), hostile.to_markdown()
    assert not any("\x1b" in view for view in (terminal, latex, markdown, hostile.to_csv(), hostile._repr_html_()))
    assert "Audit of [red]:" in terminal and "<script>" not in hostile._repr_html_()
    assert r"50\% \& \_" in latex and r"\$x\textasciicircum{}\$" in latex and "{[}red{]}" in latex
    assert r"\<script\>" in markdown
    rows = list(csv.DictReader(io.StringIO(hostile.to_csv())))
    assert "'=1+1" in {row["model"] for row in rows}
    assert [float(row["mean"]) for row in rows] == hostile.to_frame()["mean"].tolist()
    assert float(rows[0]["mean"]) == hostile.models[NAMES[0]].losses["log"].raw.mean


@pytest.mark.parametrize("kind", ["reliability", "surprisal", "losses", "differences", "ranking"])
def test_plots_draw_on_a_given_axes(hostile, kind):
    ax = Figure().subplots()
    cb.plot(kind, hostile, ax=ax).savefig(io.BytesIO(), format="png")
    labels = " ".join(text.get_text() for text in (*ax.get_legend().get_texts(), *ax.get_yticklabels()))
    assert r"\$x^\$" in labels and "_hidden" in labels


def test_plots_show_the_results_own_numbers(hostile):
    line = cb.plot("reliability", hostile, model="$x^$").axes[0].lines[0]
    assert line.get_ydata()[:3].tolist() == [
        bucket.ratio.mean for bucket in hostile.models["$x^$"].calibration.buckets[:3]
    ]
    target, model = cb.plot("cumulative", {"q": cb.score(table(zipf(5, 2)), range(5), probs=zipf(5))}).axes[0].lines
    assert (target.get_ydata(), model.get_ydata()) == (
        pytest.approx(zipf(5).cumsum()),
        pytest.approx(zipf(5, 2).cumsum()),
    )
    numbered = cb.evaluate(
        {f"step-{n}": cb.Scores([-1 - n / 10, -2]) for n in (10, 2, 30)} | {"Q4": cb.Scores([-1, -3])}
    )
    assert np.array(cb.plot("checkpoints", numbered).axes[0].lines[0].get_data()).tolist() == [[2, 10, 30], [1.6, 2, 3]]
    assert len(cb.plot("curves", ["log", "root"]).axes[0].lines) == 2


def test_infinite_loss_and_no_audit(tmp_path):
    found = cb.evaluate({"a": cb.Scores([-1, -np.inf] * 5), "b": cb.Scores([-1, -2] * 5)})
    found.report(tmp_path / "report.html")
    assert "b is better than a, by inf" in (tmp_path / "report.html").read_text()
    assert "No audit" in cb.plot("reliability", found).axes[0].texts[0].get_text()


def test_ticks_over_a_narrow_range_have_distinct_labels():
    figure = cb.plot(
        "reliability", cb.evaluate(cb.from_probabilities([[0.7, 0.2, 0.1], [0.1, 0.6, 0.3]] * 9, [0, 2] * 9))
    )
    figure.draw_without_rendering()
    labels = [label.get_text() for label in figure.axes[0].get_xticklabels()]
    assert len(set(labels)) == len(labels) > 2
