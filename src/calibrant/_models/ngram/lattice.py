"""An n-gram's spectrum by dynamic programming over states and a lattice of surprisals.

Prefixes are extended in order of surprisal. Those that reach one state within one step of the lattice merge, keeping
both their mass and their number. The number is held as a surprisal, ln(number / mass), so it cannot overflow, and a
prefix that meets no other stays exact. A scaled count is a number of strings times exp(-s), where s is the surprisal at
which their step or cell starts.
"""

import math

import numpy as np

from calibrant._base.arrays import Array, log
from calibrant._base.compiling import compiled
from calibrant._base.errors import CalibrantError
from calibrant._core.grid import Grid
from calibrant._core.lattice import CELLS, EDGES, WIDTH, logprob_to_cell
from calibrant._core.spectrum import Spectrum
from calibrant._models.ngram.chain import Automaton

_MAX_SURPRISAL = 3000.0  # nats
_NEGLIGIBLE_MASS = 1e-13
_MAX_LOOPS = 2000  # within one step


def _lattice_steps(reach: float) -> tuple[Array, Array]:
    """Return the surprisal at which each step starts, and the step of each multiple of WIDTH, up to `reach` nats.

    Steps are one cell wide for six decades of probability, and then a cell wider every three (192 cells), up to seven.
    """
    widening = [np.arange(k * 192, (k + 1) * 192, k) for k in range(2, 7)]
    starts = np.concatenate([np.arange(2 * 192), *widening, np.arange(7 * 192, reach / WIDTH + 14, 7).astype(int)])
    return starts * WIDTH, np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))


@compiled
def _extend_prefixes(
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
    """Fill `out` with each cell's scaled count and mass. Return the surprisal at which it stopped, or NaN if stuck.

    `ring` is a circular buffer of the coming steps, shaped (a power of two, states, 2). It holds the mass and the
    scaled count of the prefixes that wait at each step in each state. The first five arguments are the fields of an
    `Automaton`, and `edges` and `step_of` come from `_lattice_steps`.
    """
    wrap = len(ring) - 1
    states = ring.shape[1]
    ring[0, start] = 1.0
    for step in range(len(edges)):
        # Summing the ring is slow, so the test for stopping is made only now and then.
        if step % 32 == 0 and (edges[step] > _MAX_SURPRISAL - 10 or ring[:, :, 0].sum() < _NEGLIGIBLE_MASS):
            break
        waiting = ring[step & wrap]
        again = True
        passes = 0
        while again:  # a nearly certain move stays within the step
            again = False
            passes += 1
            if passes > states + _MAX_LOOPS:
                return math.nan
            for state in range(states):
                prefix_mass = waiting[state, 0]
                if prefix_mass == 0:
                    continue
                surprisal = edges[step] + math.log(waiting[state, 1] / prefix_mass)
                waiting[state, 0] = waiting[state, 1] = 0.0
                for move in range(np.uint64(offsets[state]), np.uint64(offsets[state + 1])):
                    total = surprisal + cost[move]
                    moved = prefix_mass * mass[move]
                    if targets[move] < 0:
                        cell = np.searchsorted(EDGES, max(total, 0.0), side="right") - 1
                        out[0, cell] += moved * math.exp(total - EDGES[cell])
                        out[1, cell] += moved
                        continue
                    next_step = max(step_of[np.uint64(np.int64(total * (1 / WIDTH)))], step)
                    slot = np.uint64(next_step & wrap)
                    target = np.uint64(targets[move])
                    d = total - edges[np.uint64(next_step)]
                    # Taylor's series for exp(d) is enough, as d is within one step.
                    exp_d = 1 + d * (1 + d * (1 / 2 + d * (1 / 6 + d * (1 / 24 + d / 120))))
                    ring[slot, target, 0] += moved
                    ring[slot, target, 1] += moved * exp_d
                    again |= (next_step == step) & (targets[move] <= state)
    return float(edges[step])


def lattice_spectrum(automaton: Automaton) -> Spectrum:
    """Return the spectrum. Unless the model's strings run out, its last cell holds all the mass from there on."""
    edges, step_of = _lattice_steps(_MAX_SURPRISAL + automaton.cost.max())
    longest_jump = int(step_of[int(automaton.cost.max() / WIDTH)]) + 3
    ring = np.zeros((1 << longest_jump.bit_length(), len(automaton.offsets) - 1, 2))
    out = np.zeros((2, CELLS))
    reached = _extend_prefixes(
        automaton.start, automaton.offsets, automaton.targets, automaton.mass, automaton.cost, edges, step_of, ring, out
    )
    if math.isnan(reached):
        raise CalibrantError(
            "this n-gram can enter a loop that it almost never leaves, so its strings cannot be counted; "
            "sharpen it less, or score it with spectrum=False"
        )
    unfinished_mass = float(ring[..., 0].sum())
    if unfinished_mass:
        last = int(logprob_to_cell(np.array(-reached)))
        out[:, last] = out[1, last:].sum() + unfinished_mass
        out[:, last + 1 :] = 0.0
    cells = np.flatnonzero(out[1])
    values = log(out[:, cells])
    values[0] += EDGES[cells]
    return Spectrum(Grid(np.zeros(1, np.uint64), cells, values[:, None], logs=True), bounded=not unfinished_mass)


@compiled
def count_endings(offsets: Array, targets: Array, cost: Array, weight: Array, ways: Array) -> None:
    """Fill ways[r, state, t] with the total weight of the ways to end a string from a state in at most r symbols.

    Only those whose costs, which here are integers, add up to t count. A way's weight is the product of its moves'.
    """
    size = ways.shape[2]
    for room in range(len(ways)):
        for state in range(ways.shape[1]):
            for move in range(offsets[state], offsets[state + 1]):
                if cost[move] < size and targets[move] < 0:
                    ways[room, state, cost[move]] += weight[move]
                elif cost[move] < size and room:
                    into = ways[room, state, cost[move] :]
                    shorter = ways[room - 1, targets[move]]
                    factor = weight[move]
                    for t in range(len(into)):
                        into[t] += factor * shorter[t]


@compiled
def sample_paths(
    start: int, offsets: Array, targets: Array, cost: Array, weight: Array, ways: Array, totals: Array, uniforms: Array
) -> Array:
    """Return, for each total cost, the moves of one string that is drawn in proportion to its weight, padded with -1.

    `ways` is as `count_endings` filled it, and `uniforms` has a random number for each string and move.
    """
    moves = np.full(uniforms.shape, -1)
    for row in range(len(totals)):
        state = start
        cost_left = totals[row]
        for taken in range(len(ways)):
            room = len(ways) - 1 - taken
            chosen = -1
            threshold = uniforms[row, taken] * ways[room, state, cost_left]
            for move in range(offsets[state], offsets[state + 1]):
                if targets[move] < 0:
                    share = weight[move] if cost[move] == cost_left else 0.0
                elif room and cost[move] <= cost_left:
                    share = weight[move] * ways[room - 1, targets[move], cost_left - cost[move]]
                else:
                    continue
                if share > 0:
                    chosen = move
                    threshold = threshold - share
                    if threshold < 0:
                        break
            if targets[chosen] < 0:
                break
            moves[row, taken] = chosen
            state = targets[chosen]
            cost_left = cost_left - cost[chosen]
    return moves
