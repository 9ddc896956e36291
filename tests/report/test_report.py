import csv
import io
import os
import shutil
from contextlib import contextmanager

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
def in_a_browser(result, path):
    """On a phone's screen, where nothing may run, be fetched or stick out."""
    browser_path = shutil.which("chromium")
    if browser_path is None and not os.environ.get("CI"):
        pytest.skip("chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    result.report(path)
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
        assert page.evaluate("document.documentElement.scrollWidth") <= 390 and page.locator("script, b").count() == 0
        yield page
    assert problems == [] and [url for url in requests if not url.startswith("data:")] == [path.as_uri()]


def test_the_page_in_a_browser(hostile, tmp_path):
    with in_a_browser(hostile, tmp_path / "report.html") as page:
        assert f"{NAMES[0]} is better than every other model" in page.inner_text("#verdict")
        drawn = page.evaluate("[...document.images].filter(image => image.naturalWidth > 0).length")
        assert drawn == 4 + 2 * len(NAMES) and page.locator(".excerpt span[title]").count() > 0
        assert all(name.replace("\x1b", "\\x1b") in page.inner_text("body") for name in NAMES)


def test_the_passages_that_diverge_most(diverging, tmp_path):
    with in_a_browser(diverging, tmp_path / "report.html") as page:
        assert page.inner_text("#verdict").split()[:4] == ["kl", NAMES[0], "is", "nearer"]
        passages = page.locator(".divergence").all_inner_texts()
        assert len(passages) == 10 and all("<script>\\x1b[1m$|" in text and text.count("%") >= 6 for text in passages)
        assert "Audit against the reference" in page.inner_text("body")
    views = repr(diverging), diverging.to_latex(), diverging.to_markdown(), diverging._repr_html_()
    assert not any("\x1b" in view for view in views) and "<script>" not in views[2] + views[3]
    assert all("furthest from" in view for view in views[::2])
    assert list(diverging.to_frame()["loss"][:3]) == ["kl", "total_variation", "top1_agreement"]


def test_text_stays_text_in_every_view(hostile):
    terminal, latex, markdown = repr(hostile), hostile.to_latex(), hostile.to_markdown()
    assert not any("\x1b" in view for view in (terminal, latex, markdown, hostile.to_csv(), hostile._repr_html_()))
    assert "Audit of [red]:" in terminal and "<script>" not in hostile._repr_html_()
    assert r"50\% \& \_" in latex and r"\$x\textasciicircum{}\$" in latex and "{[}red{]}" in latex
    assert r"\<script\>" in markdown
    rows = list(csv.DictReader(io.StringIO(hostile.to_csv())))
    assert "'=1+1" in {row["model"] for row in rows}
    assert [float(row["mean"]) for row in rows] == hostile.to_frame()["mean"].tolist()
    assert float(rows[0]["mean"]) == hostile.models[NAMES[0]].losses["log"].raw.mean


@pytest.mark.parametrize("kind", ["reliability", "surprisal", "losses", "differences"])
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
