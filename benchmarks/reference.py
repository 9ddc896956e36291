"""What a reference costs: exact KL from logits against torch, and a sketch against plain scoring.

    python benchmarks/reference.py [TEXTS.jsonl]

With texts it scores distilgpt2 on them, and on ten times as many. Linux only, for the memory.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from timing import apart, best, extra_megabytes, peak_megabytes, ratios, turns
from torch.nn.functional import kl_div

import calibrant as cb

NAME = "distilbert/distilgpt2"


def from_logits(rows, vocabulary):
    torch.manual_seed(0)
    p = torch.randn(rows, vocabulary) * 2.5
    q, targets = p + 0.2 * torch.randn_like(p), torch.randint(vocabulary, (rows,))

    def chunked(size):
        pairs = list(zip(q.split(size), p.split(size), strict=True))
        options = {"log_target": True, "reduction": "none"}
        return lambda: [kl_div(a.log_softmax(1), b.log_softmax(1), **options).sum(1) for a, b in pairs]

    def ours(spectrum):
        return lambda: cb.from_logits(q, targets, documents=np.arange(rows) * 8 // rows, reference=p, spectrum=spectrum)

    sizes = {max(2**power // vocabulary, 1) for power in range(16, 21)}
    times = best(7, audits=ours(True), bare=ours(False), **{f"chunks of {size}": chunked(size) for size in sizes})
    chunks = min(value for name, value in times.items() if name.startswith("chunks"))
    cells = [f"{times[name] * 1e3:.0f} ms | {chunks / times[name]:.2f}x" for name in ("bare", "audits")]
    memory = extra_megabytes(ours(True))
    print(f"| {rows:,} x {vocabulary:,} | {chunks * 1e3:.0f} ms | {' | '.join(cells)} | {memory:.0f} MB |")


def with_a_model(path, folder):
    texts, model = [json.loads(line)["text"] for line in path.read_text().splitlines()], cb.hf.LanguageModel(NAME)
    kept, other = folder / "kept.parquet", folder / "other.parquet"
    times = turns(
        5,
        plain=lambda: cb.score(model, texts).save(other),
        keeping=lambda: cb.score(model, texts, keep_distribution=True).save(kept),
        against=lambda: cb.score(model, texts, reference=cb.load(kept)).save(other),
    )
    print(f"Plain scoring takes {min(times['plain']):.1f} s")
    for name in ("keeping", "against"):
        print(f"{name}: {ratios(times, name, 'plain')}")
    print(f"{kept.stat().st_size / len(cb.load(kept)):,.0f} bytes a position")
    for copies in (1, 10):
        (data := folder / "data.jsonl").write_text(
            "".join(json.dumps({"text": text}) + "\n" for text in texts * copies)
        )
        print(f"{copies} times the text: {apart(__file__, '--peak', data)[0]:.0f} MB at the peak")


if sys.argv[1:2] == ["--peak"]:
    cb.run(f"hf:{NAME},temperature=1.1", sys.argv[2], reference=f"hf:{NAME}")
    print(peak_megabytes())
elif sys.argv[1:]:
    with tempfile.TemporaryDirectory() as place:
        with_a_model(Path(sys.argv[1]), Path(place))
else:
    print("| Logits | torch | KL alone | Speed-up | With both audits | Speed-up | Extra memory |")
    for shape in ((2048, 50_257), (400, 256_000)):
        from_logits(*shape)
