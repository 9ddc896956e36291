"""A target's surprisal from logits, exact near q = 1 and with no extra tensor of the logits' size kept for backward.

It is softplus(m), for the margin m = logsumexp(the other logits) - the target's logit. `log_softmax` would round it to
0 for a confident model, where loglog is then -inf.
"""

import math
from typing import Any

import torch
from torch import Tensor

_CHUNK_LOGITS = {"cpu": 1 << 18}
_DEVICE_CHUNK_LOGITS = 1 << 26


def widest_float(tensor: Tensor) -> torch.dtype:
    """Return float64, or float32 if the tensor's device has no float64."""
    return torch.float32 if tensor.device.type == "mps" else torch.float64


def _rows_per_chunk(logits: Tensor) -> int:
    limit = _CHUNK_LOGITS.get(logits.device.type, _DEVICE_CHUNK_LOGITS)
    return max(limit // max(math.prod(logits.shape[1:]), 1), 1)


def _mask_targets(logits: Tensor, index: Tensor) -> Tensor:
    """Return a copy of the logits, in at least float32, with each target's set to -inf."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32)).scatter(1, index, -math.inf)


def _finite_max(others: Tensor) -> Tensor:
    """Return each row's highest logit, without a gradient. A row of -inf gives the lowest finite number."""
    return others.detach().amax(1, keepdim=True).clamp_min(torch.finfo(others.dtype).min)


def _compute_margin(logits: Tensor, index: Tensor, top: Tensor, total: Tensor) -> Tensor:
    """Return the margin, given the other logits' maximum `top` and their sum `total` of exp(logit - top)."""
    dtype = widest_float(logits)
    return (top.to(dtype) - logits.gather(1, index).to(dtype)) + total.to(dtype).log()


class _Margin(torch.autograd.Function):
    """The margin, computed a chunk of rows at a time in both directions."""

    @staticmethod
    def forward(context: Any, logits: Tensor, index: Tensor) -> Tensor:
        tops = []
        totals = []
        step = _rows_per_chunk(logits)
        for rows, row_index in zip(logits.split(step), index.split(step), strict=True):
            others = _mask_targets(rows, row_index)
            tops.append(_finite_max(others))
            totals.append(others.sub_(tops[-1]).exp_().sum(1, keepdim=True))
        # The sum is at least 1, unless every other logit is -inf.
        top = torch.cat(tops)
        total = torch.cat(totals).clamp_min(1)
        context.save_for_backward(logits, index, top, total)
        return _compute_margin(logits, index, top, total)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        logits, index, top, total = context.saved_tensors
        if logits.dtype != torch.float16:  # In float16, loss scaling has to see an overflow.
            upstream = upstream.clamp(-torch.finfo(logits.dtype).max, torch.finfo(logits.dtype).max)
        gradient = torch.empty_like(logits)
        scale = (upstream / total).to(top.dtype)
        chunks = [tensor.split(_rows_per_chunk(logits)) for tensor in (gradient, logits, top, scale)]
        for out, rows, shift, factor in zip(*chunks, strict=True):
            torch.mul((rows - shift).exp_(), factor, out=out)
        return gradient.scatter_(1, index, -upstream.to(logits.dtype)), None


def compute_surprisal(logits: Tensor, targets: Tensor) -> Tensor:
    """Return -log softmax(logits)[target] along axis 1. It is at least exp(-600), as float64 would soon give 0.

    On a device without float64 it is at least exp(-60).
    """
    index = targets.unsqueeze(1)
    if torch.compiler.is_compiling():  # Give the compiler plain operations, without the loop over chunks.
        others = _mask_targets(logits, index)
        top = _finite_max(others)
        total = (others - top).exp().sum(1, keepdim=True)
        margin = _compute_margin(logits, index, top, torch.where(total > 0, total, 1.0))
    else:
        margin = _Margin.apply(logits, index)  # type: ignore[no-untyped-call]
    margin = margin.squeeze(1).clamp_min(-600 if margin.dtype == torch.float64 else -60)
    return torch.logaddexp(margin, torch.zeros_like(margin))
