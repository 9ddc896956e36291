"""`from_logits` and `LogitMap` against torch, on two threads: python benchmarks/kernel.py [--device cuda]

With `--device` it checks the device path against the plain twin there, and then times it. `cpu` runs it on CPU tensors.
"""

import argparse
import os
import tempfile
import time
from functools import partial

import numpy as np
from timing import apart, best, extra_megabytes

import calibrant as cb

SHAPES = [(2048, 50_257, "float32"), (2048, 50_257, "bfloat16"), (400, 256_000, "float32")]
SHAPES += [(102_400, 1000, "float32"), (200_000, 100, "float32"), (2_000_000, 10, "float32")]
SHAPES += [(4_000_000, 2, "float32")]


def first_call():
    start = time.perf_counter()
    cb.from_logits(np.zeros((4, 100), np.float32), [0] * 4)
    print(time.perf_counter() - start)


def check(logits, targets):
    """The device path's worst relative errors against the twin."""
    from calibrant._logits import numpy_twin
    from calibrant._logits.device import operations as device
    from calibrant._logits.records import GroupIndex, RowGroups

    rows = np.arange(min(len(logits), 2**23 // logits.shape[1]))
    groups, own = RowGroups(*[GroupIndex(rows % 3, 3)] * 3), targets[: len(rows)].cpu().numpy()
    found, wanted = (
        device.scan(logits, rows, own, groups),
        numpy_twin.scan(logits[: len(rows)].cpu(), rows, own, groups),
    )
    errors = {"log-probability": np.abs(found.logprob / wanted.logprob - 1).max()}
    errors["mass by bucket"] = np.abs(found.bucket_sums - wanted.bucket_sums)[:, 1].sum() / len(rows)
    errors["mass by class"] = np.abs(found.class_sums / wanted.class_sums - 1).max()
    pair = logits[: len(rows)] * 1.1, logits[: len(rows)]
    kl = [
        path.measure_divergence(*sides, rows, blocks=GroupIndex(rows % 3, 3))[0][0]
        for path, sides in ((device, pair), (numpy_twin, [side.cpu() for side in pair]))
    ]
    errors["KL"] = abs(kl[0].sum() / kl[1].sum() - 1)
    assert max(errors.values()) < 1e-3 and found.spectra[..., 0].sum() == wanted.spectra[..., 0].sum(), errors
    return max(errors.values())


def compare(rows, vocabulary, dtype, place):
    import torch
    from torch.nn.functional import cross_entropy

    torch.set_num_threads(2)
    torch.manual_seed(0)
    logits = (torch.randn(rows, vocabulary) * 2.5).to(place or "cpu", getattr(torch, dtype))
    targets, documents = torch.randint(vocabulary, (rows,), device=logits.device), np.arange(rows) * 8 // rows
    mapping = cb.LogitMap(tuple(np.arange(16.0) * 2), tuple(np.linspace(1.2, 0.7, 16)))

    def chunked(size):
        pairs = list(zip(logits.split(size), targets.split(size), strict=True))
        return lambda: torch.cat(
            [cross_entropy(part.float(), wanted, reduction="none") for part, wanted in pairs]
        ).cpu()

    audit = partial(cb.from_logits, logits, targets, documents=documents)
    sizes = {max(2**power // vocabulary, 2) for power in range(17, 28 if logits.device.type != "cpu" else 23)}
    times = best(
        3 if place == "cpu" else 9,
        settling=audit,  # torch's idle threads spin for some milliseconds, which would slow whatever came next.
        audit=audit,
        rows=partial(audit, documents=None),
        bare=partial(audit, spectrum=False),
        **{f"chunks of {size}": chunked(size) for size in sizes},
    )
    times |= best(
        3, map=lambda: mapping(logits)[-1].cpu(), softmax=lambda: logits.log_softmax(1, torch.float32)[-1].cpu()
    )
    chunks = min(value for name, value in times.items() if name.startswith("chunks"))
    cells = [f"{times['audit'] * 1e3:.0f} ms", f"{times['audit'] * 1e9 / logits.numel():.2f} ns"]
    cells += [f"{times[name] / chunks:.2f}x" for name in ("audit", "settling", "rows", "bare")]
    if place is None:
        exact = torch.cat(
            [
                -cross_entropy(part.double(), wanted, reduction="none")
                for part, wanted in zip(logits.split(4096), targets.split(4096), strict=True)
            ]
        )
        cells += [f"{times['map'] / times['softmax']:.2f}x", f"{extra_megabytes(audit):.0f} MB"]
        cells.append(f"{np.abs(audit().logprob - exact.numpy()).max():.0e}")
    else:
        cells += [f"{times['map'] / times['softmax']:.2f}x"] if place != "cpu" else []
        cells.append(f"{check(logits, targets):.0e}")
    print(f"| {rows:,} x {vocabulary:,} {dtype} | {' | '.join(cells)} |", flush=True)


def main(place):
    if place == "cpu":
        from calibrant._logits import rows
        from calibrant._logits.device import operations as device

        rows.choose_implementation = lambda *_: device
    print("logits | time | for each logit | over cross_entropy's best chunks | right after torch |")
    print("without documents | without the spectrum |")
    print("a map over log_softmax, but for --device cpu | extra memory, without --device | error")
    for shape in SHAPES:
        compare(*shape, place)
    if place is None:
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (apart(__file__, "--first", env=os.environ | {"NUMBA_CACHE_DIR": cache})[0] for _ in range(2))
        print(f"first call, imports included: {cold:.1f} s, and {warm:.1f} s in later processes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="cuda, mps or the like, or cpu")
    parser.add_argument("--first", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    first_call() if given.first else main(given.device)
