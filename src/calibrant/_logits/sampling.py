"""Tempering logits and drawing from them, in NumPy or torch."""

import numpy as np
from scipy import special

from calibrant._base.arrays import Array, Logits, is_tensor


def apply_temperature(logits: Logits, temperature: float) -> Logits:
    """Return logits divided by a temperature, in at least float32 unless the temperature is 1."""
    if temperature == 1:
        return logits
    if is_tensor(logits):
        return (logits.float() if logits.element_size() < 4 else logits) / temperature
    array = np.asarray(logits)
    return np.asarray(array.astype(np.promote_types(array.dtype, np.float32), copy=False) / temperature)


def to_host(logits: Logits) -> Logits:
    """Return logits in main memory. A tensor becomes float32."""
    return logits.float().cpu() if is_tensor(logits) else logits


def draw_outcomes(logits: Logits, rng: np.random.Generator) -> Array:
    """Draw one outcome from each row of logits, which must be in main memory."""
    if is_tensor(logits):
        probabilities = logits.softmax(-1).numpy()
    else:
        probabilities = special.softmax(np.asarray(logits, np.float64), axis=-1)
    cumulative = probabilities.cumsum(axis=-1, dtype=np.float64)
    points = (1 - rng.random(len(cumulative))) * cumulative[:, -1]
    return np.array([np.searchsorted(row, point) for row, point in zip(cumulative, points, strict=True)])
