"""A `LogitMap` as a torch module, written with only those operations that every exporter supports."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from calibrant._base.arrays import Array


class MapModule(nn.Module):
    """A module from logits to calibrated log-probabilities, in float32 or the logits' own wider type."""

    knots: Tensor
    widths: Tensor
    slopes: Tensor
    biases: Tensor

    def __init__(
        self, knots: Sequence[float], slopes: Sequence[float], biases: Array, floor: float, scale: float
    ) -> None:
        super().__init__()
        self.scale = float(scale)
        self.pieces = len(knots)
        self.floor = float(floor)
        self.log_floor = math.log(floor) if floor else -math.inf
        widths = [after - before for before, after in zip(knots, [*knots[1:], math.inf], strict=True)]
        for name, values in {"knots": knots, "widths": widths, "slopes": slopes, "biases": biases}.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))

    def forward(self, logits: Tensor) -> Tensor:
        logprob = torch.log_softmax(self.scale * (logits if logits.dtype == torch.float64 else logits.float()), -1)
        surprisal = -(logprob.clamp(min=self.log_floor) if self.floor > 0 else logprob)
        mapped = torch.zeros_like(surprisal) + self.biases
        for piece in range(self.pieces):
            length = torch.minimum(torch.relu(surprisal - self.knots[piece]), self.widths[piece])
            mapped = mapped - self.slopes[piece] * length
        logprob = torch.log_softmax(mapped, -1)
        if self.floor > 0:
            outcomes = torch.ones_like(logprob).sum(-1, keepdim=True)
            return torch.log(logprob.exp() + self.floor * (1 - logprob.exp() * outcomes))
        return logprob
