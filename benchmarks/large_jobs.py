"""Whole commands on large inputs: python benchmarks/large_jobs.py wikitext2-test.jsonl"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import calibrant as cb


def command(*arguments):
    """Its seconds, and its peak in MB."""
    start = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, "-m", "calibrant", *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    assert not status, arguments
    return time.perf_counter() - start, usage.ru_maxrss / 1024


articles = [json.loads(line)["text"] for line in Path(sys.argv[1]).read_text().splitlines()]
lines, rng = (
    "".join(line + "\n" for text in articles for line in text.splitlines() if line.strip()),
    np.random.default_rng(0),
)
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    for copies in (45, 450):
        with open("text.txt", "w") as file:
            file.writelines([lines] * copies)
        seconds, peak = command("fit", "text.txt", "--order", "5", "-o", "characters")
        print(f"a character 5-gram on {os.path.getsize('text.txt') / 1e6:.0f} MB: {seconds:.0f} s, {peak:.0f} MB")

    Path("articles.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in articles))
    Path("test.txt").write_text(lines[:50_000])
    fitted, _ = command("fit", "articles.jsonl", "--order", "5", "--unit", "word", "-o", "words")
    again = min(command("evaluate", "words", "--data", "test.txt")[0] for _ in range(3))
    print(f"a word 5-gram: fitted and saved in {fitted:.1f} s, and then evaluated in {again:.1f} s")

    logits = rng.standard_normal((20_000, 500), np.float32) * 3
    targets, documents = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1), np.arange(20_000) // 100
    scores = {f"model-{at}": cb.from_logits(logits * (0.7 + at / 40), targets, documents=documents) for at in range(30)}
    start, result = time.perf_counter(), cb.evaluate(scores)
    evaluated = time.perf_counter()
    result.report("report.html")
    print(
        f"30 models: evaluated in {evaluated - start:.1f} s, and reported in {time.perf_counter() - evaluated:.1f} s "
        f"and {os.path.getsize('report.html') / 1e6:.1f} MB"
    )
