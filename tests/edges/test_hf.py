"""Training with Hugging Face's Trainer."""

import pytest
from worlds import only

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import calibrant as cb
from calibrant.hf import AuditCallback, use_loss


def trainer_for(architecture, folder, accumulation):
    torch.manual_seed(0)
    if architecture == "gpt2":
        config = transformers.GPT2Config(
            vocab_size=30, n_embd=16, n_layer=1, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
        )
    else:
        config = transformers.LlamaConfig(
            vocab_size=30, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
        )
    tokens = torch.randint(30, (4, 8))
    rows = [
        {"input_ids": row, "labels": torch.where(torch.arange(8) < length, row, -100)}
        for row, length in zip(tokens, (8, 2, 5, 1), strict=True)
    ]
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4 // accumulation,
        gradient_accumulation_steps=accumulation,
        max_steps=1,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0,
        report_to=[],
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    return transformers.Trainer(
        transformers.AutoModelForCausalLM.from_config(config), arguments, train_dataset=rows, eval_dataset=rows
    ), rows


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("per", ["token", "sequence"])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_trainers_gradient_does_not_depend_on_accumulation(architecture, per, accumulation, tmp_path):
    trainer, rows = trainer_for(architecture, tmp_path, accumulation)
    tokens, labels = (torch.stack([row[key] for row in rows]) for key in ("input_ids", "labels"))
    parameters = list(trainer.model.parameters())
    loss = cb.torch.local_loss(
        trainer.model(tokens).logits[:, :-1].transpose(1, 2), labels[:, 1:], "shifted-loglog", per=per
    )
    expected = [
        value.detach() - gradient
        for value, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True)
    ]
    use_loss(trainer, "shifted-loglog", per=per).train()
    torch.testing.assert_close([value.detach() for value in parameters], expected, atol=1e-6, rtol=1e-5)


def test_the_callback_logs_the_audit(tmp_path):
    trainer, _ = trainer_for("llama", tmp_path, 1)
    trainer.add_callback(callback := AuditCallback(trainer))
    metrics = trainer.evaluate()
    assert trainer.state.log_history[-1]["eval_audit_log_loss"] == pytest.approx(metrics["eval_loss"], abs=1e-5)
    assert only(callback.evaluation).observations == 12


def test_each_evaluation_set_has_its_own_keys_and_the_lowest_loss_is_best(tmp_path):
    trainer, rows = trainer_for("llama", tmp_path, 1)
    trainer.eval_dataset = {"first": rows[:2], "second": rows[2:]}
    trainer.add_callback(AuditCallback(trainer))
    metrics = trainer.evaluate()
    for name in trainer.eval_dataset:
        assert metrics[f"eval_{name}_audit_log_loss"] == pytest.approx(metrics[f"eval_{name}_loss"], abs=1e-5)
    assert not transformers.TrainingArguments(tmp_path, metric_for_best_model="audit_log_loss").greater_is_better


@pytest.mark.parametrize("averages", [False, True])
def test_the_loss_does_not_depend_on_the_number_of_devices(tmp_path, averages):
    """Under DataParallel the outputs are gathered before the loss is taken, so one device can stand for two."""
    found = []
    for n_gpu in (1, 2):
        trainer, rows = trainer_for("llama", tmp_path, 1)
        trainer.args._n_gpu, trainer.args.average_tokens_across_devices = n_gpu, averages
        batch = trainer.data_collator(rows)
        count = use_loss(trainer, "shifted-loglog")._get_num_items_in_batch([batch], torch.device("cpu"))
        found.append(trainer.compute_loss(trainer.model, batch, num_items_in_batch=count).item())
    assert found[1] == pytest.approx(found[0])
