"""When does training under another loss help? Five seeds, on two cores.

    python benchmarks/study.py digits
    python benchmarks/study.py words

Every model is judged on clean held-out data. Half of that calibrates it, and the other half gives the figures.
"""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import numpy as np
import torch
from scipy import stats

import calibrant as cb
from calibrant.torch import LocalLoss

SEEDS = 5
LOSSES = ("log", "shifted-loglog", "box-cox:0.7", "linear")
LETTERS = "abcdefghijklmnopqrstuvwxyz"
LONGEST = 10


def judged(logits, targets, documents=None):
    """Log loss, the audit's total variation and verdict, and log loss after a fitted map."""
    half = len(targets) // 2
    with warnings.catch_warnings(action="ignore"):
        mapping = cb.LogitMap.fit(logits[:half], targets[:half])
    documents = None if documents is None else documents[half:]
    before, after = (
        cb.evaluate(cb.from_logits(values, targets[half:], documents=documents), losses="log").models["model"]
        for values in (logits[half:], mapping(logits[half:]))
    )
    audit = before.calibration
    return (
        before.losses["log"].raw.mean,
        audit.total_variation,
        after.losses["log"].raw.mean,
        audit.verdict == "miscalibrated",
    )


def digits(noise, loss, _, seed):
    """A small network on scikit-learn's digits, with a share of the training labels drawn at random."""
    from sklearn.datasets import load_digits

    rng = np.random.default_rng(seed)
    images, labels = load_digits(return_X_y=True)
    order = rng.permutation(len(labels))
    images, labels = torch.tensor(images[order] / 16, dtype=torch.float32), torch.tensor(labels[order])
    noisy = torch.where(
        torch.tensor(rng.random(1000) < noise), torch.tensor(rng.integers(10, size=1000)), labels[:1000]
    )
    network = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    optimiser, criterion = torch.optim.Adam(network.parameters(), 1e-2), LocalLoss(loss, warmup_steps=50)
    for _ in range(500):
        optimiser.zero_grad()
        criterion(network(images[:1000]), noisy).backward()
        optimiser.step()
    logits, targets = network(images[1000:]).detach(), labels[1000:]
    return 100 * (logits.argmax(1) == targets).double().mean().item(), *judged(logits, targets)


def encode(words):
    """Windows of the five symbols before each position, and the targets. Symbol 0 is both the start and the end."""
    padded = torch.zeros(len(words), 5 + LONGEST + 1, dtype=torch.long)
    targets = torch.full((len(words), LONGEST + 1), -100)
    for row, word in enumerate(words):
        symbols = torch.tensor([*(LETTERS.index(letter) + 1 for letter in word), 0])
        padded[row, 5 : 5 + len(symbols)] = targets[row, : len(symbols)] = symbols
    return padded.unfold(1, 5, 1)[:, :-1], targets


def words(noise, loss, per, seed):
    """A character network on frequent English words, with a share of the training strings being random letters."""
    import wordfreq

    rng = np.random.default_rng(seed)
    english = [word for word in wordfreq.top_n_list("en", 6000) if set(word) <= set(LETTERS) and len(word) <= LONGEST]
    shares = np.array([wordfreq.word_frequency(word, "en") for word in english])
    shares /= shares.sum()
    junk = ["".join(rng.choice(list(LETTERS), rng.integers(3, LONGEST + 1))) for _ in range(3000)]
    inputs, targets = encode(english + junk)
    mixture = np.append((1 - noise) * shares, np.full(len(junk), noise / len(junk)))
    network = torch.nn.Sequential(
        torch.nn.Embedding(27, 12),
        torch.nn.Flatten(2),
        torch.nn.Linear(60, 96),
        torch.nn.ReLU(),
        torch.nn.Linear(96, 27),
    )
    steps = 600
    optimiser, criterion = (
        torch.optim.Adam(network.parameters(), 1e-2),
        LocalLoss(loss, per=per, warmup_steps=steps // 3),
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.05, steps)
    for batch in torch.tensor(rng.choice(len(mixture), (steps, 96), p=mixture)):
        optimiser.zero_grad()
        criterion(network(inputs[batch]).transpose(1, 2), targets[batch]).backward()
        optimiser.step()
        schedule.step()
    logits, targets = network(inputs[: len(english)]).detach(), targets[: len(english)]
    logprob = -torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none").sum(1)
    held_out = torch.tensor(rng.choice(len(english), 2000, p=shares))
    # The mass shared with the clean distribution rewards neither junk nor a collapse onto a few words.
    overlap = np.minimum(logprob.exp().numpy(), shares).sum()
    return 100 * overlap, *judged(logits[held_out], targets[held_out], np.arange(len(held_out)))


def run(job):
    study, *arguments = job
    torch.set_num_threads(1)
    torch.manual_seed(arguments[-1])
    return study(*arguments)


def main(name):
    study, quality, noises, units = {
        "digits": (digits, "accuracy, %", (0.0, 0.2, 0.4), ("token",)),
        "words": (words, "overlap, %", (0.0, 0.2, 0.5), ("token", "sequence")),
    }[name]
    cases = [case for case in product(noises, LOSSES, units) if case[1:] != ("log", "sequence")]
    with ProcessPoolExecutor(2) as pool:
        results = np.array(list(pool.map(run, [(study, *case, seed) for case in cases for seed in range(SEEDS)])))
    print(f"| noise | loss | {quality} | log loss | total variation | log loss after the map | miscalibrated |")
    print("| --: | --- | --: | --: | --: | --: | --: |")
    for (noise, loss, per), runs in zip(cases, results.reshape(len(cases), SEEDS, -1), strict=True):
        half = stats.t.ppf(0.975, SEEDS - 1) * stats.sem(runs)
        cells = [f"{runs[:, i].mean():.{places}f} ± {half[i]:.{places}f}" for i, places in enumerate((1, 2, 2, 2))]
        label = f"`{loss}`" + (" per sequence" if per == "sequence" else "")
        print(f"| {noise:.0%} | {label} | {' | '.join(cells)} | {int(runs[:, 4].sum())} of {SEEDS} |")


if __name__ == "__main__":
    main(sys.argv[1])
