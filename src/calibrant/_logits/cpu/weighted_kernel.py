"""The compiled kernel for rows with sample weights, which the other kernels' integer sums cannot hold."""

import math

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.compiling import compiled
from calibrant._logits.cpu.normaliser import find_normaliser_exactly
from calibrant._logits.cpu.placing import count_outcome
from calibrant._logits.cpu.simd import decode, read_row


@compiled
def scan(
    layout: tuple[Array, Array, int, Array],
    targets: Array,
    groups: tuple[Array, Array, Array],
    logprob: Array,
    spectra: Array,
    bucket_sums: Array,
    class_sums: Array,
    weights: Array,
) -> None:
    """Do what `wide_kernel.scan` does, one outcome at a time, for rows in any order."""
    flat, row_starts, stride, buffer = layout
    blocks, strata, pools = groups
    no_stratum = np.empty((0, 2))
    for r in range(len(row_starts)):
        row = read_row(flat, row_starts[r], stride, buffer)
        anchor, offset = find_normaliser_exactly(row)
        logprob[r] = 0.0 - ((anchor - decode(row[targets[r]])) + offset)
        if math.isnan(logprob[r]) or not weights[r]:
            continue
        if len(spectra):
            spectrum = spectra[blocks[r]]
            stratum_sums = bucket_sums[strata[r]] if len(bucket_sums) else no_stratum
            for i in range(len(row)):
                count_outcome((anchor - decode(row[i])) + offset, spectrum, stratum_sums, weights[r])
        if len(class_sums):
            for i in range(len(row)):
                class_sums[pools[r], i] += weights[r] * math.exp((decode(row[i]) - anchor) - offset)
