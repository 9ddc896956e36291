"""The cells of surprisal in which spectra are counted. Saved files refer to them by index, so they never change.

Cell c holds EDGES[c] <= s < EDGES[c + 1]. The head (q >= 0.1) narrows geometrically towards q = 1, the body is
uniform with 64 cells a decade down to 1e-40, the far tail widens geometrically, and a last cell holds q = 0.
"""

import math

import numpy as np

from calibrant._base.arrays import Array

DECADE = math.log(10)
WIDTH = DECADE / 64  # of a cell of the body, in nats
BODY_CELLS = 39 * 64
FAR_RATE = 128  # cells for each factor e of surprisal

# Round probabilities (a uniform model over 100 classes) would sit on an edge, where rounding error could put what was
# observed and what was expected in different buckets. Edges lie just past them.
_NUDGE = 2e-5
_MARKS = (0.99, 0.9, 0.75, 0.5, 0.25)  # the probabilities above 0.1 at which the audit's buckets are cut
_mark_edges = -np.log(_MARKS) + _NUDGE
EVEN_HEAD_EDGES = (np.arange(10, 128) + 0.37) * WIDTH / 2  # from q = 0.83 on, apart from the marks
_head = np.sort(np.concatenate(([0.0], np.exp2(np.arange(-320, -20) / 8), EVEN_HEAD_EDGES, _mark_edges)))
_body = DECADE + _NUDGE + WIDTH * np.arange(BODY_CELLS)
_far = (40 * DECADE + _NUDGE) * np.exp(np.arange(9 * FAR_RATE) / FAR_RATE)

EDGES = np.concatenate((_head, _body, _far, [np.inf]))
FIRST_BODY_CELL = len(_head)  # the first cell of the body
FIRST_FAR_CELL = FIRST_BODY_CELL + BODY_CELLS  # the first cell of the far tail
ZERO_CELL = len(EDGES) - 1  # the cell of q = 0
UNBOUNDED_CELL = ZERO_CELL - 1  # the cell with no upper end
CELLS = ZERO_CELL + 1

# The first cell of each audit bucket, and log10 of the probability at each bucket's top, without the nudge.
AUDIT_STARTS = np.concatenate(
    (
        [0],
        np.searchsorted(EDGES, _mark_edges),
        np.arange(FIRST_BODY_CELL, FIRST_FAR_CELL, 64),
        np.arange(FIRST_FAR_CELL, ZERO_CELL, 32),
        [ZERO_CELL],
    )
)
AUDIT_EDGES = EDGES[AUDIT_STARTS]
AUDIT_LOG10 = np.concatenate(
    (
        [0.0],
        np.log10(_MARKS),
        -np.arange(1.0, 41),
        -EDGES[FIRST_FAR_CELL + 32 : ZERO_CELL : 32] / DECADE,
        [-np.inf, -np.inf],
    )
)


def logprob_to_cell(logprob: Array) -> Array:
    """Return the cell of each log-probability."""
    return np.asarray(np.searchsorted(EDGES, -logprob, side="right") - 1)


def cell_to_audit_bucket(cells: Array) -> Array:
    """Return the audit's bucket of each cell."""
    return np.asarray(np.searchsorted(AUDIT_STARTS, cells, side="right") - 1)


# The kernels find a cell of the head without a search. A surprisal's step is its float32 bits shifted right by
# `STEP_SHIFT`, less `FIRST_STEP`, and `CELL_OF_STEP` gives the cell in which each step begins.
# No step has more than one edge in it, so one comparison with the next edge settles the cell.
STEP_SHIFT, LEAST_STEP = 14, 2.0**-41
FIRST_STEP = int(np.float32(LEAST_STEP).view(np.int32)) >> STEP_SHIFT
_steps = np.arange(
    FIRST_STEP, (int(np.float32(EDGES[FIRST_BODY_CELL]).view(np.int32)) >> STEP_SHIFT) + 2, dtype=np.int32
)
CELL_OF_STEP = logprob_to_cell(-(_steps << STEP_SHIFT).view(np.float32).astype(np.float64) * (1 - 1e-7)).astype(
    np.uint16
)
