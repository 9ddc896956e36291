"""Local losses as drop-ins for `cross_entropy`."""

import warnings
from functools import partial
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from calibrant._base.errors import CalibrantError, check_whole, quote
from calibrant._core.losses import Loss, LossLike, loss as find_loss
from calibrant.torch._surprisal import surprisal, widest

Reduction: TypeAlias = Literal["mean", "sum", "none"]
Per: TypeAlias = Literal["token", "sequence"]


def _trainable(name: LossLike) -> Loss:
    """The loss, with a warning if it is unsafe to train on."""
    loss = find_loss(name)
    loss.require_local("be trained on here; choose a local loss")
    if not torch.compiler.is_compiling() and loss.constants is not None:
        if loss.unbounded_below:
            warnings.warn(
                f"{loss.name} is unbounded below, so training collapses onto easy targets; use shifted-loglog",
                stacklevel=3,
            )
        elif loss.slope(200.0) > 1e3:
            warnings.warn(
                f"{loss.name}'s gradient grows as a power of 1/q, so one rare target can wreck training", stacklevel=3
            )
    return loss


def _reduced(s: Tensor, weight: Tensor, loss: Loss, reduction: str, per: str, log_share: float | Tensor) -> Tensor:
    if reduction not in ("mean", "sum", "none") or per not in ("token", "sequence"):
        raise CalibrantError(
            f"reduction is {quote(reduction)} and per is {quote(per)}; give mean, sum or none, and token or sequence"
        )
    if not isinstance(log_share, Tensor) and not 0 <= log_share <= 1:
        raise CalibrantError(f"log_share is {log_share}; give a share from 0 to 1")
    if per == "sequence":
        if s.ndim < 2:
            raise CalibrantError("per='sequence' needs targets of shape (sequences, positions)")
        s, weight = torch.where(weight > 0, s, 0.0).flatten(1).sum(1), (weight > 0).flatten(1).any(1).to(s.dtype)
    # What is ignored takes a harmless value first, so that no NaN reaches the gradient.
    s = torch.where(weight != 0, s, 1.0)
    values = loss.value(s)
    if isinstance(log_share, Tensor) or log_share:
        values = (1 - log_share) * values + log_share * torch.where(torch.as_tensor(log_share > 0), s, 0.0)
    values = values * weight
    if reduction == "none":
        return torch.as_tensor(values)
    total = weight.sum()
    return torch.as_tensor(values.sum() / torch.where(total > 0, total, 1.0) if reduction == "mean" else values.sum())


def _check(logits: Tensor, targets: Tensor, weight: Tensor | None, per: str) -> None:
    if not logits.is_floating_point() or logits.ndim < 2 or not logits.shape[1]:
        raise CalibrantError(
            f"logits is {logits.dtype} of shape {tuple(logits.shape)}; give floats of shape (batch, classes, ...)"
        )
    wanted = logits.shape if targets.is_floating_point() else (logits.shape[0], *logits.shape[2:])
    if tuple(targets.shape) != tuple(wanted):
        raise CalibrantError(
            f"logits of shape {tuple(logits.shape)} need {targets.dtype} targets of shape {tuple(wanted)}, not "
            f"{tuple(targets.shape)}. "
            "As in cross_entropy, classes go on axis 1 (try logits.transpose(1, 2)) and class indices are integers"
        )
    if weight is not None and (tuple(weight.shape) != (logits.shape[1],) or per == "sequence"):
        raise CalibrantError(
            f"weight must hold one number for each of the {logits.shape[1]} classes, and applies only per token"
        )


def local_loss(
    logits: Tensor,
    targets: Tensor,
    loss: LossLike,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    per: Per = "token",
    log_share: float | Tensor = 0.0,
) -> Tensor:
    """`cross_entropy` under any local loss, with the same shapes, class weights, `ignore_index` and reductions.

    With `per="sequence"` the loss applies to each row's total log-probability, and the mean is over rows. `log_share`
    mixes in that much log loss, for a warm-up. If every target is ignored the loss and its gradient are 0. The result
    is at least float32.

    >>> local_loss(torch.tensor([[20.0, 0.0]]), torch.tensor([0]), "shifted-loglog").item() < 3e-9
    True
    """
    found = _trainable(loss)
    if logits.ndim == 1:
        options = {"ignore_index": ignore_index, "reduction": reduction, "per": per, "log_share": log_share}
        return local_loss(logits[None], targets[None], loss, weight=weight, **options).squeeze()  # type: ignore[arg-type]
    _check(logits, targets, weight, per)
    precision, wide = torch.promote_types(logits.dtype, torch.float32), widest(logits)
    if targets.is_floating_point():
        if per != "token":
            raise CalibrantError("per='sequence' needs class indices as targets, not probabilities")
        return _of_soft_targets(logits, targets, found, weight, reduction, log_share).to(precision)
    kept = targets.long() != ignore_index
    chosen = torch.where(kept, targets, 0).long()
    if not torch.compiler.is_compiling() and (bad := (chosen < 0) | (chosen >= logits.shape[1])).any():
        where = bad.nonzero()[0].tolist()
        raise CalibrantError(
            f"targets{where} is {int(targets[tuple(where)])}, but classes run from 0 to {logits.shape[1] - 1}; "
            f"mark padding with ignore_index, {ignore_index}"
        )
    weights = kept.to(wide) if weight is None else kept * weight.to(wide)[chosen]
    return _reduced(surprisal(logits, chosen), weights, found, reduction, per, log_share).to(precision)


def _of_soft_targets(
    logits: Tensor, targets: Tensor, loss: Loss, weight: Tensor | None, reduction: str, log_share: float | Tensor
) -> Tensor:
    """The expected loss under each row of class probabilities."""
    shares = targets if weight is None else targets * weight.view(-1, *[1] * (logits.ndim - 2))
    s = -torch.log_softmax(logits, 1, dtype=widest(logits))
    kept_apart = "none" if reduction in ("mean", "sum") else reduction
    values = _reduced(_off_zero(s, loss), shares, loss, kept_apart, "token", log_share).sum(1)
    return values if reduction == "none" else values.sum() / (max(values.numel(), 1) if reduction == "mean" else 1)


def _off_zero(s: Tensor, loss: Loss) -> Tensor:
    """For a loss whose slope is infinite at q = 1: a surprisal that has rounded to 0 is taken as 1e-9."""
    steep = ~torch.isfinite(loss.slope(torch.zeros((), dtype=s.dtype, device=s.device)))
    return torch.where(steep & (s <= 0), 1e-9, s)


def logprob_loss(
    logprob: Tensor,
    loss: LossLike,
    *,
    mask: Tensor | None = None,
    reduction: Reduction = "mean",
    per: Per = "token",
    log_share: float | Tensor = 0.0,
) -> Tensor:
    """The same losses on targets' log-probabilities, such as the negated `reduction="none"` output of a fused kernel.

    `mask` is true where a position counts.

    >>> logprob_loss(torch.tensor([0.0, -5.0]), "linear", mask=torch.tensor([True, False])).item()
    -1.0
    """
    found = _trainable(loss)
    if mask is not None and mask.shape != logprob.shape:
        raise CalibrantError(
            f"mask has shape {tuple(mask.shape)} and logprob {tuple(logprob.shape)}; give one flag for each"
        )
    s = -logprob.to(widest(logprob))
    weights = torch.ones_like(s) if mask is None else mask.bool().to(s.dtype)
    if not torch.compiler.is_compiling() and (s * weights < -1e-3).any():
        raise CalibrantError("a log-probability is positive; negate a per-token cross-entropy first")
    precision = torch.promote_types(logprob.dtype, torch.float32)
    return _reduced(_off_zero(s, found), weights, found, reduction, per, log_share).to(precision)


class LocalLoss(torch.nn.Module):
    """`local_loss` as a module, in place of `CrossEntropyLoss`.

    Bounded losses give a fresh model almost no gradient. With `warmup_steps`, the loss moves in a straight line from
    log loss to `loss` over that many calls made in training mode with gradients on.
    """

    weight: Tensor | None
    steps: Tensor

    def __init__(
        self,
        loss: LossLike,
        *,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        per: Per = "token",
        warmup_steps: int = 0,
    ) -> None:
        super().__init__()
        check_whole("warmup_steps", warmup_steps, 0)
        _trainable(loss)
        self._loss = find_loss(loss)
        self.ignore_index, self.reduction, self.per, self.warmup_steps = ignore_index, reduction, per, warmup_steps
        self.register_buffer("weight", weight)
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The loss."""
        share: float | Tensor = 0.0
        if self.warmup_steps and self.training and torch.is_grad_enabled():
            share = (1 - self.steps / self.warmup_steps).clamp_min(0).to(logits.device)
            self.steps += 1
        loss = partial(local_loss, weight=self.weight, ignore_index=self.ignore_index, reduction=self.reduction)
        return loss(logits, targets, self._loss, per=self.per, log_share=share)

    def extra_repr(self) -> str:
        """The loss's name."""
        return self._loss.name
