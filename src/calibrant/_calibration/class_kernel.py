"""The compiled sums behind the fit of a map with class biases."""

import math

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.compiling import compiled
from calibrant._logits.cpu.simd import add_in_any_order, exp, larger

LANES = 4  # copies of the sums by piece, so that one add need not wait for the last


@compiled
def add_sums(
    entries: tuple[Array, Array, Array, Array],
    rows: Array,
    lines: Array,
    biases: Array,
    normalisers: Array,
    by_piece: Array,
    by_class: Array,
) -> None:
    """Fill the rows' log normalisers, and add what the map gives to each piece and to each class.

    `entries` are their classes, pieces, surprisals and log weights, and `lines` each piece's offset and slope. A piece
    gets its mass and its mass times surprisal. A class gets its mass, and the variance of its count.
    """
    classes, pieces, surprisals, log_weights = entries
    terms = np.empty(classes.shape[1])
    for at, row in enumerate(rows):
        own, piece, surprisal, log_weight = classes[row], pieces[row], surprisals[row], log_weights[row]
        top, total = -1e300, 0.0
        for i in range(len(terms)):
            terms[i] = log_weight[i] + biases[own[i]] - (lines[piece[i], 0] + lines[piece[i], 1] * surprisal[i])
            top = larger(top, terms[i])
        for i in range(len(terms)):
            terms[i] = exp(terms[i] - top)
            total = add_in_any_order(total, terms[i])
        normalisers[at], scale = top + math.log(total), 1 / total
        for i in range(len(terms)):
            share = terms[i] * scale
            by_piece[i % LANES, piece[i], 0] += share
            by_piece[i % LANES, piece[i], 1] += share * surprisal[i]
            by_class[own[i], 0] += share
            by_class[own[i], 1] += share * (1 - share)
