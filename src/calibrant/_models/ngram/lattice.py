"""An n-gram's spectrum by dynamic programming over states and a lattice of surprisals.

Prefixes are extended in order of surprisal. Those that reach one state within one step of the lattice merge, keeping
both their mass and their number. The number is held as a surprisal, ln(number / mass), so it cannot overflow, and a
prefix that meets no other stays exact.
"""

import math

import numpy as np

from calibrant._base.arrays import Array, log
from calibrant._base.compiling import compiled
from calibrant._base.errors import CalibrantError
from calibrant._core.grid import Grid
from calibrant._core.lattice import CELLS, EDGES, WIDTH, cell_of
from calibrant._core.spectrum import Spectrum
from calibrant._models.ngram.chain import Automaton

_REACH = 3000.0  # nats
_NEGLIGIBLE = 1e-13
_MOST_LOOPS = 2000  # within one step


def _steps(reach: float) -> tuple[Array, Array]:
    """Steps that widen from one cell to seven: where each starts, and the step of each multiple of WIDTH."""
    widening = [np.arange(k * 192, (k + 1) * 192, k) for k in range(2, 7)]
    starts = np.concatenate([np.arange(2 * 192), *widening, np.arange(7 * 192, reach / WIDTH + 14, 7).astype(int)])
    return starts * WIDTH, np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))


@compiled
def _advance(
    start: int,
    offsets: Array,
    targets: Array,
    mass: Array,
    cost: Array,
    edges: Array,
    step_of: Array,
    ring: Array,
    out: Array,
) -> float:
    """Fill `out` with each cell's mass and scaled count. Returns the surprisal at which it stopped, or NaN if stuck."""
    wrap, states = len(ring) - 1, ring.shape[1]
    ring[0, start] = 1.0
    for step in range(len(edges)):
        if step % 32 == 0 and (edges[step] > _REACH - 10 or ring[:, :, 0].sum() < _NEGLIGIBLE):
            break
        here, again, passes = ring[step & wrap], True, 0
        while again:  # a nearly certain move stays within the step
            again, passes = False, passes + 1
            if passes > states + _MOST_LOOPS:
                return math.nan
            for state in range(states):
                held = here[state, 0]
                if held == 0:
                    continue
                surprisal = edges[step] + math.log(here[state, 1] / held)
                here[state, 0] = here[state, 1] = 0.0
                for move in range(np.uint64(offsets[state]), np.uint64(offsets[state + 1])):
                    total, part = surprisal + cost[move], held * mass[move]
                    if targets[move] < 0:
                        cell = np.searchsorted(EDGES, max(total, 0.0), side="right") - 1
                        out[0, cell] += part * math.exp(total - EDGES[cell])
                        out[1, cell] += part
                        continue
                    to = max(step_of[np.uint64(np.int64(total * (1 / WIDTH)))], step)
                    d = total - edges[np.uint64(to)]
                    slot, target = np.uint64(to & wrap), np.uint64(targets[move])
                    ring[slot, target, 0] += part
                    ring[slot, target, 1] += part * (1 + d * (1 + d * (1 / 2 + d * (1 / 6 + d * (1 / 24 + d / 120)))))
                    again |= (to == step) & (targets[move] <= state)
    return float(edges[step])


def lattice_spectrum(machine: Automaton) -> Spectrum:
    """The spectrum. Unless the model's strings run out, its last cell holds all the mass from there on."""
    edges, step_of = _steps(_REACH + machine.cost.max())
    span = int(step_of[int(machine.cost.max() / WIDTH)]) + 3
    ring, out = np.zeros((1 << span.bit_length(), len(machine.offsets) - 1, 2)), np.zeros((2, CELLS))
    reached = _advance(
        machine.start, machine.offsets, machine.targets, machine.mass, machine.cost, edges, step_of, ring, out
    )
    if math.isnan(reached):
        raise CalibrantError(
            "this n-gram can enter a loop that it almost never leaves, so its strings cannot be counted; "
            "sharpen it less, or score it with spectrum=False"
        )
    rest = float(ring[..., 0].sum())
    if rest:
        last = int(cell_of(np.array(-reached)))
        out[:, last], out[:, last + 1 :] = out[1, last:].sum() + rest, 0.0
    cells = np.flatnonzero(out[1])
    values = log(out[:, cells])
    values[0] += EDGES[cells]
    return Spectrum(Grid(np.zeros(1, np.uint64), cells, values[:, None], logs=True), bounded=not rest)


@compiled
def count_endings(offsets: Array, targets: Array, cost: Array, weight: Array, ways: Array) -> None:
    """Fill ways[r, state, t]: the weight of the endings from a state that have at most r symbols and whole cost t."""
    size = ways.shape[2]
    for room in range(len(ways)):
        for state in range(ways.shape[1]):
            for move in range(offsets[state], offsets[state + 1]):
                if cost[move] < size and targets[move] < 0:
                    ways[room, state, cost[move]] += weight[move]
                elif cost[move] < size and room:
                    into, shorter = ways[room, state, cost[move] :], ways[room - 1, targets[move]]
                    factor = weight[move]
                    for t in range(len(into)):
                        into[t] += factor * shorter[t]


@compiled
def walk_endings(
    start: int, offsets: Array, targets: Array, cost: Array, weight: Array, ways: Array, totals: Array, chances: Array
) -> Array:
    """For each total cost, the moves of one string drawn in proportion to those weights, padded with -1."""
    moves = np.full(chances.shape, -1)
    for row in range(len(totals)):
        state, left = start, totals[row]
        for taken in range(len(ways)):
            room, chosen = len(ways) - 1 - taken, -1
            wanted = chances[row, taken] * ways[room, state, left]
            for move in range(offsets[state], offsets[state + 1]):
                if targets[move] < 0:
                    share = weight[move] if cost[move] == left else 0.0
                elif room and cost[move] <= left:
                    share = weight[move] * ways[room - 1, targets[move], left - cost[move]]
                else:
                    continue
                if share > 0:
                    chosen, wanted = move, wanted - share
                    if wanted < 0:
                        break
            if targets[chosen] < 0:
                break
            moves[row, taken], state, left = chosen, targets[chosen], left - cost[chosen]
    return moves
