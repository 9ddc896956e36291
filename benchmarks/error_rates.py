"""Error rates on rare events and skewed differences, over a grid of seeded simulations.

    python benchmarks/error_rates.py [--runs N] [--all] [FAMILY...]

It prints the worst cell for each claim. The worst of many noisy rates is too high, so the three worst cells are run
again, ten times as often and from another seed, and the highest of those rates is given. `--all` lists every cell.
"""

import argparse
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import numpy as np
from scipy.special import expit, log_softmax, logit

import calibrant as cb
from calibrant._analysis.compare.planning import is_settled
from calibrant._analysis.criteria import Criteria
from calibrant._analysis.estimator import Estimator
from calibrant._analysis.evaluate import analyse
from calibrant._analysis.summary.stream import summarise_all
from calibrant._analysis.summary.summary import Summary
from calibrant._base.options import GateOptions
from calibrant._checks.gates import are_gates_settled, check_gates
from calibrant._jobs.scoring.sequential import LEAST_DOCUMENTS

RATES = (0.001, 0.01, 0.05, 0.2)
# Each is the mean rows in a document, the sigma of the lognormal lengths, and whether a document's rows are alike.
CLUSTERINGS = {
    "independent rows": (1, 0.0, False),
    "documents": (10, 0.0, False),
    "bursts": (10, 0.0, True),
    "uneven bursts": (10, 1.5, True),
}


@dataclass(frozen=True)
class Cell:
    family: str
    world: str  # "half the risk", "twice the risk", "sharpened", "lognormal harm" or "lognormal gain"
    parameter: float  # the rate of events, or the lognormal's sigma
    rows: int
    clustering: str
    slices: int = 1

    def __str__(self):
        parameter = f"σ = {self.parameter:g}" if "lognormal" in self.world else f"rate {self.parameter:.1%}"
        return f"{self.world}, {parameter}, {self.rows:,} rows, {self.clustering}, {self.slices} slice(s)"


def draw_units(world, parameter, count, rng):
    """Return two models' log-probabilities of every outcome, and the outcomes that came. The first is the better."""
    if "lognormal" in world:  # Only the outcome's own probability is given, and it is never over 1/2.
        excess = 0.01 * rng.lognormal(0, parameter, count)
        harm = excess if world == "lognormal harm" else 0.02 * np.exp(parameter**2 / 2) - excess
        base = -rng.uniform(2, 4, count) - np.maximum(-harm, 0)
        return base[:, None], (base - harm)[:, None], np.zeros(count, int)
    if world == "sharpened":
        logits = rng.normal(size=(count, 10))
        logits[:, 0] += 3.2 - logit(parameter) + rng.normal(size=count)
        return log_softmax(logits, 1), log_softmax(1.5 * logits, 1), (logits + rng.gumbel(size=logits.shape)).argmax(1)
    risk = 0.45 * expit(logit(parameter / 0.45) - 0.5 * (parameter < 0.1) + rng.normal(size=count))
    rival = risk / 2 if world == "half the risk" else 2 * risk
    return np.log(np.c_[1 - risk, risk]), np.log(np.c_[1 - rival, rival]), (rng.random(count) < risk).astype(int)


@cache
def find_truth(world, parameter):
    """Return the first model's expected log loss, and the second's expected harm."""
    first, second, _ = draw_units(world, parameter, 1_000_000, np.random.default_rng(0))
    if "lognormal" in world:
        return -first.mean(), 0.01 * np.exp(parameter**2 / 2)
    return -(np.exp(first) * first).sum(1).mean(), (np.exp(first) * (first - second)).sum(1).mean()


def draw_rows(cell, rng):
    """Return what `draw_units` does for each row, and each row's document."""
    length, sigma, alike = CLUSTERINGS[cell.clustering]
    count = cell.rows // length
    lengths = np.maximum(np.round(length * rng.lognormal(-(sigma**2) / 2, sigma, count)), 1).astype(int)
    documents = np.repeat(np.arange(count), lengths)
    columns = draw_units(cell.world, cell.parameter, count if alike else len(documents), rng)
    return *(column[documents] if alike else column for column in columns), documents


def draw_scores(cell, rng, first_document=0):
    first, second, targets, documents = draw_rows(cell, rng)
    labels = None if cell.clustering == "independent rows" else documents + first_document
    slices = {"s": documents % cell.slices} if cell.slices > 1 else None
    chosen = np.arange(len(targets)), targets
    return {name: cb.Scores(x[chosen], documents=labels, slices=slices) for name, x in (("a", first), ("b", second))}


def misses(estimate, truth):
    return estimate.low > truth or estimate.high < truth


def judge_intervals(cell, rng):
    """Return which claims about log loss are false in one run. Both gates have the true harm as their margin."""
    loss, harm = find_truth(cell.world, cell.parameter)
    gates = GateOptions(require_no_worse=harm, fail_if_worse=harm, every_slice=cell.slices > 1)
    criteria = replace(Criteria.of("log", by="s" if cell.slices > 1 else None), gates=gates)
    estimator = Estimator.of(summarise_all(draw_scores(cell, rng), criteria), criteria)
    result = analyse(estimator)
    checks = check_gates(result, estimator).checks
    failing, passing = checks[: len(checks) // 2], checks[len(checks) // 2 :]
    parts = result.slices or [result]
    return {
        "a loss's interval misses": any(misses(part.models["a"].losses["log"].raw, loss) for part in parts),
        "a difference's interval misses": any(misses(part.comparisons[0].difference, -harm) for part in parts),
        "the worse model wins": any(part.comparisons[0].winner == "b" for part in parts),
        "--require-no-worse passes": passing[-1].passed is True,
        "--fail-if-worse fails": failing[-1].passed is False,
    }


def judge_audits(cell, rng):
    """Return which claims that need the models' whole distributions are false in one run."""
    first, second, targets, documents = draw_rows(cell, rng)
    labels = None if cell.clustering == "independent rows" else documents
    scores = {
        name: cb.from_probabilities(np.exp(x), targets, documents=labels) for name, x in (("a", first), ("b", second))
    }
    result = cb.evaluate(scores, by="class")
    true, wrong = ({model.calibration.verdict, model.classes.verdict} for model in result.models.values())
    claims = {
        "the truth is called miscalibrated": "miscalibrated" in true,
        "the truth loses under an improper loss": any(pair.winner == "b" for pair in result.comparisons[1:]),
    }
    if cell.world != "sharpened":  # whose classes are as common as it expects, and whose buckets may be
        claims["a risk that is off by 2 is called calibrated"] = "calibrated" in wrong
    return claims


def judge_stopping(cell, rng):
    """Return which claims are false where a run stops early. The data doubles between looks, up to the cell's rows."""
    _, harm = find_truth(cell.world, cell.parameter)
    criteria = replace(Criteria.of("log"), anytime=True, gates=GateOptions(require_no_worse=harm))
    length = CLUSTERINGS[cell.clustering][0]
    summary, rows, passed, winner = Summary(), 0, False, None
    while rows < cell.rows:
        step = max(rows, LEAST_DOCUMENTS * length)
        summary = summary.merge(summarise_all(draw_scores(replace(cell, rows=step), rng, rows), criteria))
        rows += step
        estimator = Estimator.of(summary, criteria)
        if is_settled(estimator, 0.0) or rows >= cell.rows:
            result = analyse(estimator)
            is_over = rows >= cell.rows or are_gates_settled(result, estimator, has_every_slice=True)
            winner = winner or result.comparisons[0].winner
            passed |= is_over and check_gates(result, estimator).passed
    return {"stopped early, the worse model wins": winner == "b", "stopped early, --require-no-worse passes": passed}


JUDGES = {"intervals": judge_intervals, "audits": judge_audits, "stopping": judge_stopping}


def list_cells():
    rare = [*product(("half the risk", "twice the risk", "sharpened"), RATES)]
    skewed = [*product(("lognormal harm", "lognormal gain"), (0.5, 1.0, 1.5))]
    sizes = [(30, 1), (300, 1), (300, 10), (3000, 1), (3000, 10), (3000, 50), (100_000, 1), (100_000, 50)]
    for (world, parameter), clustering in product(rare + skewed, CLUSTERINGS):
        length = CLUSTERINGS[clustering][0]
        for rows, slices in sizes:
            # The largest size is slow, and is tried only where the events are rarest or the skew is greatest.
            is_wanted = rows < 100_000 or (parameter in (0.001, 1.5) and world != "sharpened")
            if is_wanted and rows // length // slices >= 6:
                yield Cell("intervals", world, parameter, rows, clustering, slices)
            if is_wanted and slices == 1 and rows >= 300 and (world, parameter) in rare:
                yield Cell("audits", world, parameter, rows, clustering)
        yield Cell("stopping", world, parameter, 15_000, clustering)


def simulate(cell, runs, seed):
    """Return the share of runs in which each claim is false. Cells that are slow get a quarter of the runs."""
    if cell.rows * cell.slices >= 15_000 or cell.family == "audits":
        runs //= 4
    rng = np.random.default_rng(seed)
    counts = Counter()
    for _ in range(runs):
        counts.update({claim: int(is_false) for claim, is_false in JUDGES[cell.family](cell, rng).items()})
    return {claim: count / runs for claim, count in counts.items()}, runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(JUDGES), metavar="FAMILY", help=", ".join(JUDGES))
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--all", action="store_true")
    arguments = parser.parse_args()
    cells = [cell for cell in list_cells() if cell.family in arguments.families]
    by_claim = defaultdict(dict)
    with ProcessPoolExecutor() as pool:
        for cell, (rates, _) in zip(
            cells, pool.map(simulate, cells, [arguments.runs] * len(cells), range(len(cells))), strict=True
        ):
            if arguments.all:
                print(cell, *(f"{claim}: {rate:.1%}" for claim, rate in rates.items()), sep=" | ", flush=True)
            for claim, rate in rates.items():
                by_claim[claim, "lognormal" in cell.world][cell] = rate
        worst = {key: sorted(rates, key=rates.get)[-3:] for key, rates in by_claim.items()}
        again = {cell: None for key, chosen in worst.items() for cell in chosen if by_claim[key][cell]}
        again = {cell: pool.submit(simulate, cell, 10 * arguments.runs, len(cells)) for cell in again}
        for (claim, is_skewed), rates in sorted(by_claim.items()):
            heading = f"{claim}, on {'lognormal data' if is_skewed else 'rare events'}, {len(rates)} cells"
            repeated = [cell for cell in worst[claim, is_skewed] if rates[cell]]
            if not repeated:
                print(f"{heading}: never")
                continue
            cell = max(repeated, key=lambda cell: again[cell].result()[0][claim])
            rerun, runs = again[cell].result()
            print(f"{heading}: mean {np.mean(list(rates.values())):.1%}, worst {rerun[claim]:.1%} of {runs} at {cell}")


if __name__ == "__main__":
    main()
