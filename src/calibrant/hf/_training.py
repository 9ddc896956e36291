"""Local losses and the audit in Hugging Face's `Trainer`, for causal language models."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from transformers import Trainer, TrainerCallback

from calibrant._base.errors import CalibrantError
from calibrant._core.losses import DEFAULT_LOSSES, LossLike
from calibrant._report.evaluation import Evaluation
from calibrant.torch import LocalLoss, local_loss, logprob_loss
from calibrant.torch._surprisal import widest_float

_IGNORED = -100


def _check_shapes(logits: torch.Tensor, labels: torch.Tensor | None) -> None:
    if logits.ndim != 3 or labels is None or labels.shape != logits.shape[:2]:
        raise CalibrantError("this needs a causal language model, and batches with `labels` shaped like `input_ids`")


def _shift_labels(batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Return the labels moved one place left, to line up with the logits. Moving the logits would copy them.

    A batch that has `shift_labels` has had this done already.
    """
    if "shift_labels" in batch:
        return batch["shift_labels"]
    return torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=_IGNORED)


def _sum_by_sequence(values: torch.Tensor, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Return the sum of `values` over each sequence's targets, as a column.

    A collator may pack several sequences into one line of the batch, and mark where they start under one of three keys.
    The column is then padded with zeros to one entry for each position.
    """
    is_first_token = torch.zeros_like(values, dtype=torch.bool)
    if "cu_seq_lens_q" in batch:
        is_first_token.view(-1)[batch["cu_seq_lens_q"][:-1].long().to(is_first_token.device)] = True
    elif "seq_idx" in batch:
        is_first_token[:, 1:] = batch["seq_idx"].diff() != 0
    elif "position_ids" in batch and batch["position_ids"].shape == values.shape:
        is_first_token[:, 1:] = batch["position_ids"].diff() <= 0
    else:
        return values.sum(1, keepdim=True)
    is_first_target = torch.nn.functional.pad(is_first_token[:, 1:], (0, 1))  # The targets are shifted left.
    is_first_target[:, 0] = True
    sequence_ids = is_first_target.flatten().cumsum(0) - 1
    return values.new_zeros(values.numel()).index_add(0, sequence_ids, values.flatten())[:, None]


def _compute_router_loss(outputs: object, config: object) -> torch.Tensor | float:
    """Return what a mixture of experts adds to its own loss to balance the experts, or 0 for another model."""
    aux_loss = outputs.get("aux_loss") if isinstance(outputs, dict) else None
    if not isinstance(aux_loss, torch.Tensor):
        return 0.0
    for key in ("router_aux_loss_coef", "aux_loss_coef"):
        if (weight := getattr(config, key, None)) is not None:
            return float(weight) * aux_loss
    raise CalibrantError(
        "the model adds an aux_loss of a weight that use_loss cannot find; add it to local_loss yourself"
    )


def _validate_trainer(trainer: Trainer, per: str) -> None:
    """Refuse a model or a setting that `use_loss` would train wrongly."""
    if trainer.model.config.is_encoder_decoder or per not in ("token", "sequence"):
        raise CalibrantError(
            "use_loss is for causal language models, per 'token' or 'sequence'; otherwise call local_loss"
        )
    config = trainer.model.config.get_text_config()
    if hasattr(config, "decoder_layers"):
        raise CalibrantError("a decoder such as BART's does not shift its labels, and use_loss does; call local_loss")
    if trainer.args.label_smoothing_factor or getattr(config, "z_loss_coefficient", 0):
        raise CalibrantError(
            "a local loss sees only the target's probability, so use_loss would drop label smoothing or z-loss; "
            "set label_smoothing_factor and z_loss_coefficient to 0"
        )


def _mask_counted_items(batch: Mapping[str, torch.Tensor], per: str) -> torch.Tensor:
    """Return a mask of the items that the mean is over: the targets that count, or the sequences that have any."""
    mask = _shift_labels(batch) != _IGNORED
    return mask if per == "token" else _sum_by_sequence(mask.long(), batch) > 0


def use_loss(
    trainer: Trainer, loss: LossLike, *, per: Literal["token", "sequence"] = "token", warmup_steps: int = 0
) -> Trainer:
    """Make a `Trainer` train under a local loss, and return it: `use_loss(Trainer(...), "dft").train()`.

    The mean is over a whole accumulation window on all devices, so the gradient does not depend on how the batch is
    split. A router's balancing loss is added to each batch, as the model adds it. Label smoothing and z-loss are
    refused.

    Args:
        trainer: The `Trainer` of a causal language model. It is changed in place.
        loss: A local loss or its name.
        per: With "sequence", the loss applies to each sequence's total log-probability, and the mean is over sequences.
            A packed row is several sequences.
        warmup_steps: The number of optimiser steps over which the loss moves from log loss to `loss`.
    """
    LocalLoss(loss, warmup_steps=warmup_steps)  # This refuses a bad loss or warm-up before training starts.
    _validate_trainer(trainer, per)
    config = trainer.model.config.get_text_config()
    original_count_items = trainer._get_num_items_in_batch  # noqa: SLF001 (there is no public way to change it)
    original_compute_loss = trainer.compute_loss
    current_batch: dict[str, torch.Tensor] = {}  # The Trainer does not pass it on to `compute_local_loss`.

    def compute_loss_with_batch(
        model: torch.nn.Module, inputs: dict[str, torch.Tensor], *args: object, **kwargs: object
    ) -> object:
        current_batch.update(inputs)
        try:
            return original_compute_loss(model, inputs, *args, **kwargs)
        finally:
            current_batch.clear()

    def count_items(batches: list[dict[str, torch.Tensor]], device: torch.device) -> object:
        # The Trainer counts the labels that are not ignored, and for some types of model skips the first column. So it
        # is given stand-in labels: an ignored column, and then one label for each item.
        stand_ins = []
        for batch in batches:
            if "labels" in batch:
                labels = torch.where(_mask_counted_items(batch, per), 0, _IGNORED)
                stand_ins.append({"labels": torch.nn.functional.pad(labels, (1, 0), value=_IGNORED)})
        if trainer.args.n_gpu > 1 and not trainer.args.average_tokens_across_devices:
            stand_ins *= trainer.args.n_gpu  # The Trainer divides the count by this number, and would round it.
        return original_count_items(stand_ins, device)

    def compute_local_loss(
        outputs: Any, labels: torch.Tensor, num_items_in_batch: torch.Tensor | int | None = None
    ) -> torch.Tensor:
        """Return a batch's loss, in the form that the Trainer asks of a `compute_loss_func`."""
        logits = outputs["logits"] if isinstance(outputs, dict) else outputs[0]
        _check_shapes(logits, labels)
        batch = {**current_batch, "labels": labels}
        targets = _shift_labels(batch).to(logits.device)
        mask = _mask_counted_items(batch, per).to(logits.device)
        logprob = -local_loss(logits.flatten(0, 1), targets.flatten(), "log", reduction="none").view_as(targets)
        if per == "sequence":
            logprob = _sum_by_sequence(logprob.to(widest_float(logprob)), batch)
        log_share = 0.0
        if warmup_steps and trainer.model.training:
            log_share = max(1 - trainer.state.global_step / warmup_steps, 0.0)
        total = logprob_loss(logprob, loss, mask=mask, reduction="sum", per=per, log_share=log_share)
        count = torch.as_tensor(mask.sum() if num_items_in_batch is None else num_items_in_batch, device=total.device)
        count = count.flatten()[0]  # DataParallel has a copy for each device.
        mean = total.to(torch.promote_types(logits.dtype, torch.float32)) / count.clamp_min(1)
        # Under DataParallel this is the loss of all the devices' rows, and the Trainer may multiply it by their number.
        is_multiplied = num_items_in_batch is not None and trainer.args.average_tokens_across_devices
        return (mean + _compute_router_loss(outputs, config)) / (max(trainer.args.n_gpu, 1) if is_multiplied else 1)

    trainer.compute_loss = compute_loss_with_batch
    trainer.compute_loss_func = compute_local_loss
    trainer._get_num_items_in_batch = count_items  # noqa: SLF001 (as above)
    return trainer


class AuditCallback(TrainerCallback):  # type: ignore[misc]
    """A callback that logs losses and the audit, as `eval_audit_*`: `trainer.add_callback(AuditCallback(trainer))`.

    At each evaluation it makes its own pass over the evaluation data. `evaluation` holds the latest whole result.
    The keys of losses end in `_loss`, as in `eval_audit_log_loss`, so the Trainer knows that lower is better. Each of
    several evaluation sets has its own, as in `eval_news_audit_log_loss`.

    Args:
        trainer: The `Trainer` of a causal language model, to which the callback is added.
        losses: The losses to log.
    """

    def __init__(self, trainer: Trainer, losses: LossLike | Iterable[LossLike] = DEFAULT_LOSSES) -> None:
        from calibrant.torch import AuditMetric

        self._trainer = trainer
        self._metric = AuditMetric(losses)
        self.evaluation: Evaluation | None = None

    def on_evaluate(
        self, args: Any, state: Any, control: Any, *, eval_dataloader: Any, metrics: Any = None, **_: object
    ) -> None:
        """Audit the model, and add the figures to the log and to the evaluation's metrics."""
        trainer = self._trainer
        metric = self._metric.to(args.device)
        metric.reset()
        examples_done = 0
        dataset_size = getattr(eval_dataloader, "total_dataset_length", None)
        with torch.no_grad():
            for batch in eval_dataloader:
                inputs = dict(trainer._prepare_inputs(batch))  # noqa: SLF001 (Trainer's own way onto the device)
                labels = inputs.pop("labels", None)
                logits = trainer.model(**inputs).logits
                _check_shapes(logits, labels)
                targets = _shift_labels({**inputs, "labels": labels}).to(logits.device, copy=True)
                if args.world_size > 1 and dataset_size is not None:
                    # Accelerate fills the ranks' last batches by repeating examples, which must not count twice.
                    remaining = dataset_size - examples_done - args.process_index * len(targets)
                    targets[max(remaining, 0) :] = _IGNORED
                examples_done += len(targets) * args.world_size
                metric.update(logits, targets)
        self.evaluation = metric.evaluation()
        # The Trainer's own keys say which set this is, as in `eval_news_runtime`.
        prefix = next((key.removesuffix("_runtime") for key in metrics or () if key.endswith("_runtime")), "eval")
        losses = next(iter(self.evaluation.models.values())).losses
        logs = {}
        for name, value in metric.compute().items():
            is_loss = name.removesuffix("_calibrated") in losses
            logs[f"{prefix}_audit_{name}{'_loss' if is_loss else ''}"] = float(value)
        trainer.log(dict(logs))
        if metrics is not None:
            metrics.update(logs)
