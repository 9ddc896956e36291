"""Applying a map of surprisal to logits."""

import math
from typing import NamedTuple

import numpy as np

from calibrant._base.arrays import Array, Logits, is_tensor


class Shape(NamedTuple):
    """The surprisal s becomes offset + slope * s from each knot on. `floor` is 0 if there is none."""

    knots: Array
    slopes: Array
    offsets: Array
    biases: Array  # one for each class, or a single 0
    floor: float


def mapped(logits: Logits, shape: Shape) -> Logits:
    most = -math.log(shape.floor) if shape.floor else math.inf
    if is_tensor(logits):
        import torch

        surprisal = -torch.log_softmax(logits, -1, dtype=torch.promote_types(logits.dtype, torch.float32)).clamp(
            min=-most
        )
        knots, slopes, offsets, biases = (surprisal.new_tensor(values) for values in shape[:4])
        piece = torch.bucketize(surprisal.contiguous(), knots[1:])
        found = torch.log_softmax(biases - torch.addcmul(offsets[piece], slopes[piece], surprisal), -1)
        return (
            torch.logaddexp(found + math.log1p(-shape.floor * found.shape[-1]), found.new_tensor(-most))
            if shape.floor
            else found
        )
    from scipy.special import log_softmax

    nats = np.minimum(-log_softmax(np.asarray(logits, np.float64), axis=-1), most)
    index = np.searchsorted(shape.knots[1:], nats)
    logs = np.asarray(log_softmax(shape.biases - (shape.offsets[index] + shape.slopes[index] * nats), axis=-1))
    return np.logaddexp(logs + math.log1p(-shape.floor * logs.shape[-1]), -most) if shape.floor else logs
