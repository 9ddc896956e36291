"""`from_logits` against torch, on about 1e8 logits and 2 threads."""

import os
import sys
import tempfile
import time

import numpy as np
from timing import apart, best, extra_megabytes

import calibrant as cb


def first_call():
    start = time.perf_counter()
    cb.from_logits(np.zeros((4, 100), np.float32), [0] * 4)
    print(time.perf_counter() - start)


def compare(rows, vocabulary, dtype):
    import torch
    from torch.nn.functional import cross_entropy

    torch.set_num_threads(2)
    torch.manual_seed(0)
    logits = (torch.randn(rows, vocabulary) * 2.5).to(getattr(torch, dtype))
    targets, documents = torch.randint(vocabulary, (rows,)), np.arange(rows) * 8 // rows

    def chunked(size):
        pairs = list(zip(logits.split(size), targets.split(size), strict=True))
        return lambda: [cross_entropy(part.float(), wanted, reduction="none") for part, wanted in pairs]

    def histogram():
        logprob = logits.float().log_softmax(1).ravel()
        cells = (logprob * -28).long()
        return torch.bincount(cells), torch.bincount(cells, logprob.exp())

    def audit():
        return cb.from_logits(logits, targets, documents=documents)

    sizes = {max(2**power // vocabulary, 2) for power in range(16, 24)}
    times = best(
        7,
        audit=audit,
        bare=lambda: cb.from_logits(logits, targets, spectrum=False),
        read=logits.sum,
        **{f"chunks of {size}": chunked(size) for size in sizes},
    )
    memory = extra_megabytes(audit)
    times |= best(2, whole=chunked(rows), histogram=histogram)
    chunks = min(value for name, value in times.items() if name.startswith("chunks"))
    exact = torch.cat(
        [
            -cross_entropy(*pair, reduction="none")
            for pair in zip(map(torch.Tensor.double, logits.split(64)), targets.split(64), strict=True)
        ]
    )
    cells = [
        f"{times['audit'] * 1e3:.0f} ms",
        *(f"{peer / times['audit']:.2f}x" for peer in (times["whole"], chunks, times["histogram"])),
    ]
    cells += [
        f"{times['bare'] * 1e3:.0f} ms",
        f"{chunks / times['bare']:.2f}x",
        f"{times['bare'] / times['read']:.2f}x",
    ]
    cells += [f"{memory:.0f} MB", f"{np.abs(audit().logprob - exact.numpy()).max():.0e}"]
    print(f"| {rows:,} x {vocabulary:,} {dtype} | {' | '.join(cells)} |", flush=True)


def main():
    print("logits | with spectrum | speed-up over cross_entropy, its best chunks, log_softmax + bincount |")
    print("without | speed-up over the best chunks | time / torch.sum | extra memory | error")
    for shape in (
        (2048, 50_257, "float32"),
        (2048, 50_257, "bfloat16"),
        (102_400, 1000, "float32"),
        (400, 256_000, "float32"),
    ):
        compare(*shape)
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (apart(__file__, "first", env=os.environ | {"NUMBA_CACHE_DIR": cache})[0] for _ in range(2))
    print(f"first call, imports included: {cold:.1f} s, and {warm:.1f} s in later processes")


if __name__ == "__main__":
    first_call() if sys.argv[1:] else main()
