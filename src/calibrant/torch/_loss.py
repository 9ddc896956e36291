"""Local losses as drop-in replacements for `cross_entropy`."""

import warnings
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from calibrant._base.errors import CalibrantError, check_integer, quote
from calibrant._core.losses import Loss, LossLike, loss as find_loss
from calibrant.torch._surprisal import compute_surprisal, widest_float

Reduction: TypeAlias = Literal["mean", "sum", "none"]
Per: TypeAlias = Literal["token", "sequence"]


def _resolve_training_loss(name: LossLike) -> Loss:
    """Return the local loss of this name, and warn if it is unsafe to train on."""
    loss = find_loss(name)
    loss.require_local("be trained on here; choose a local loss")
    if not torch.compiler.is_compiling() and loss.constants is not None:
        if loss.unbounded_below:
            warnings.warn(
                f"{loss.name} is unbounded below, so training collapses onto easy targets; use shifted-loglog",
                stacklevel=3,
            )
        elif loss.slope(200.0) > 1e3:  # Even at a surprisal of 200 nats, a safe slope is small: log loss has 1.
            warnings.warn(
                f"{loss.name}'s gradient grows as a power of 1/q, so one rare target can wreck training", stacklevel=3
            )
    return loss


def _apply_and_reduce(
    surprisal: Tensor, weight: Tensor, loss: Loss, *, reduction: str, per: str, log_share: float | Tensor
) -> Tensor:
    """Return the loss of each surprisal, times its weight, under the reduction. A weight of 0 ignores a position.

    Per sequence, each sequence's surprisals are summed first. `log_share` is the share of log loss to mix in.
    """
    if reduction not in ("mean", "sum", "none") or per not in ("token", "sequence"):
        raise CalibrantError(
            f"reduction is {quote(reduction)} and per is {quote(per)}; give mean, sum or none, and token or sequence"
        )
    if not isinstance(log_share, Tensor) and not 0 <= log_share <= 1:
        raise CalibrantError(f"log_share is {log_share}; give a share from 0 to 1")
    if per == "sequence":
        if surprisal.ndim < 2:
            raise CalibrantError("per='sequence' needs targets of shape (sequences, positions)")
        mask = weight > 0
        surprisal = torch.where(mask, surprisal, 0.0).flatten(1).sum(1)
        weight = mask.flatten(1).any(1).to(surprisal.dtype)
    # What is ignored takes a harmless value first, so that no NaN reaches the gradient.
    surprisal = torch.where(weight != 0, surprisal, 1.0)
    values = loss.value(surprisal)
    if isinstance(log_share, Tensor) or log_share:
        values = (1 - log_share) * values + log_share * torch.where(torch.as_tensor(log_share > 0), surprisal, 0.0)
    values = values * weight
    if reduction == "none":
        return torch.as_tensor(values)
    if reduction == "sum":
        return torch.as_tensor(values.sum())
    total_weight = weight.sum()
    return torch.as_tensor(values.sum() / torch.where(total_weight > 0, total_weight, 1.0))


def _validate_shapes(logits: Tensor, targets: Tensor, weight: Tensor | None, per: str) -> None:
    if not logits.is_floating_point() or logits.ndim < 2 or not logits.shape[1]:
        raise CalibrantError(
            f"logits is {logits.dtype} of shape {tuple(logits.shape)}; give floats of shape (batch, classes, ...)"
        )
    expected_shape = logits.shape if targets.is_floating_point() else (logits.shape[0], *logits.shape[2:])
    if tuple(targets.shape) != tuple(expected_shape):
        raise CalibrantError(
            f"logits of shape {tuple(logits.shape)} need {targets.dtype} targets of shape {tuple(expected_shape)}, not "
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
    """Return `cross_entropy` under any local loss, with the same shapes, class weights, `ignore_index` and reductions.

    If every target is ignored, the loss and its gradient are 0. The result is at least float32.

    Args:
        logits: Floats shaped `(batch, classes, ...)`, or `(classes,)` for one example.
        targets: Class indices, shaped like `logits` without the classes, or probabilities, shaped like `logits`.
        loss: A local loss or its name.
        weight: A weight for each class. It applies only per token.
        ignore_index: The target that marks a position to leave out.
        reduction: "mean", "sum" or "none".
        per: With "sequence", the loss applies to each row's total log-probability, and the mean is over rows.
        log_share: The share of log loss to mix in, from 0 to 1, for a warm-up.

    >>> local_loss(torch.tensor([[20.0, 0.0]]), torch.tensor([0]), "shifted-loglog").item() < 3e-9
    True
    """
    definition = _resolve_training_loss(loss)
    if logits.ndim == 1:
        return local_loss(
            logits[None],
            targets[None],
            loss,
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            per=per,
            log_share=log_share,
        ).squeeze()
    _validate_shapes(logits, targets, weight, per)
    result_dtype = torch.promote_types(logits.dtype, torch.float32)
    working_dtype = widest_float(logits)
    if targets.is_floating_point():
        if per != "token":
            raise CalibrantError("per='sequence' needs class indices as targets, not probabilities")
        value = _soft_target_loss(logits, targets, definition, weight=weight, reduction=reduction, log_share=log_share)
        return value.to(result_dtype)
    mask = targets.long() != ignore_index
    target_ids = torch.where(mask, targets, 0).long()
    if not torch.compiler.is_compiling():
        _refuse_unknown_classes(target_ids, logits.shape[1], ignore_index)
    weights = mask.to(working_dtype) if weight is None else mask * weight.to(working_dtype)[target_ids]
    surprisal = compute_surprisal(logits, target_ids)
    value = _apply_and_reduce(surprisal, weights, definition, reduction=reduction, per=per, log_share=log_share)
    return value.to(result_dtype)


def _refuse_unknown_classes(target_ids: Tensor, n_classes: int, ignore_index: int) -> None:
    out_of_range = (target_ids < 0) | (target_ids >= n_classes)
    if out_of_range.any():
        index = out_of_range.nonzero()[0].tolist()
        raise CalibrantError(
            f"targets{index} is {int(target_ids[tuple(index)])}, but classes run from 0 to {n_classes - 1}; "
            f"mark padding with ignore_index, {ignore_index}"
        )


def _soft_target_loss(
    logits: Tensor, targets: Tensor, loss: Loss, *, weight: Tensor | None, reduction: str, log_share: float | Tensor
) -> Tensor:
    """Return the expected loss under each row of class probabilities, under the reduction."""
    weighted_targets = targets if weight is None else targets * weight.view(-1, *[1] * (logits.ndim - 2))
    surprisal = -torch.log_softmax(logits, 1, dtype=widest_float(logits))
    surprisal = _avoid_zero_surprisal(surprisal, loss)
    term_reduction = "none" if reduction in ("mean", "sum") else reduction  # An unknown one is refused below.
    terms = _apply_and_reduce(
        surprisal, weighted_targets, loss, reduction=term_reduction, per="token", log_share=log_share
    )
    values = terms.sum(1)
    if reduction == "none":
        return values
    return values.sum() / max(values.numel(), 1) if reduction == "mean" else values.sum()


def _avoid_zero_surprisal(surprisal: Tensor, loss: Loss) -> Tensor:
    """Replace a surprisal that has rounded to 0 by 1e-9, if the loss's slope is infinite there."""
    is_steep = ~torch.isfinite(loss.slope(torch.zeros((), dtype=surprisal.dtype, device=surprisal.device)))
    return torch.where(is_steep & (surprisal <= 0), 1e-9, surprisal)


def logprob_loss(
    logprob: Tensor,
    loss: LossLike,
    *,
    mask: Tensor | None = None,
    reduction: Reduction = "mean",
    per: Per = "token",
    log_share: float | Tensor = 0.0,
) -> Tensor:
    """Return what `local_loss` does, from the targets' log-probabilities in place of logits.

    Args:
        logprob: Each target's log-probability, such as the negated `reduction="none"` output of a fused kernel.
        loss: A local loss or its name.
        mask: True at each position that counts, shaped like `logprob`.
        reduction: "mean", "sum" or "none".
        per: With "sequence", the loss applies to each row's total log-probability, and the mean is over rows.
        log_share: The share of log loss to mix in, from 0 to 1, for a warm-up.

    >>> logprob_loss(torch.tensor([0.0, -5.0]), "linear", mask=torch.tensor([True, False])).item()
    -1.0
    """
    definition = _resolve_training_loss(loss)
    if mask is not None and mask.shape != logprob.shape:
        raise CalibrantError(
            f"mask has shape {tuple(mask.shape)} and logprob {tuple(logprob.shape)}; give one flag for each"
        )
    surprisal = -logprob.to(widest_float(logprob))
    weights = torch.ones_like(surprisal) if mask is None else mask.bool().to(surprisal.dtype)
    if not torch.compiler.is_compiling() and (surprisal * weights < -1e-3).any():
        raise CalibrantError("a log-probability is positive; negate a per-token cross-entropy first")
    surprisal = _avoid_zero_surprisal(surprisal, definition)
    value = _apply_and_reduce(surprisal, weights, definition, reduction=reduction, per=per, log_share=log_share)
    return value.to(torch.promote_types(logprob.dtype, torch.float32))


class LocalLoss(torch.nn.Module):
    """`local_loss` as a module, to use in place of `CrossEntropyLoss`.

    Args:
        loss: A local loss or its name.
        weight: A weight for each class. It applies only per token.
        ignore_index: The target that marks a position to leave out.
        reduction: "mean", "sum" or "none".
        per: With "sequence", the loss applies to each row's total log-probability, and the mean is over rows.
        warmup_steps: The number of calls over which the loss moves linearly from log loss to `loss`. Only calls in
            training mode with gradients on count. Without a warm-up, a bounded loss gives a fresh model almost no
            gradient.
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
        check_integer("warmup_steps", warmup_steps, 0)
        self._loss = _resolve_training_loss(loss)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.per = per
        self.warmup_steps = warmup_steps
        self.register_buffer("weight", weight)
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the loss, and advance any warm-up by one step."""
        log_share: float | Tensor = 0.0
        if self.warmup_steps and self.training and torch.is_grad_enabled():
            log_share = (1 - self.steps / self.warmup_steps).clamp_min(0).to(logits.device)
            self.steps += 1
        return local_loss(
            logits,
            targets,
            self._loss,
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            per=self.per,
            log_share=log_share,
        )

    def extra_repr(self) -> str:
        """Return the loss's name."""
        return self._loss.name
