"""Each public route gives on a CUDA GPU what it gives on the CPU. These tests skip where there is none."""

import numpy as np
import pytest
from worlds import assert_same, corpus, only, sentences, write_rows

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")

import tiny

import calibrant as cb
from calibrant.hf import AuditCallback, LanguageModel, LogitMapProcessor, use_loss
from calibrant.torch import AuditMetric, LocalLoss, local_loss

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def sequences(rng, dtype=torch.float32, vocabulary=60):
    """Logits shaped (40, 50, vocabulary), with targets of which some are ignored."""
    logits, targets, _ = corpus(rng, vocabulary=vocabulary)
    logits, targets = (torch.tensor(array[:2000]).unflatten(0, (40, 50)) for array in (logits, targets))
    targets[::3, :20] = -100
    return logits.to(dtype), targets


def raw_means(result):
    return [loss.raw.mean for model in result.models.values() for loss in model.losses.values()]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocabulary", [2, 60, 5000])
def test_logits_give_the_same_evaluation(rng, dtype, vocabulary):
    reference, targets = sequences(rng, dtype, vocabulary)
    logits = reference * 1.1

    def evaluate_on(device):
        documents = torch.arange(40, device=device)
        scores = cb.from_logits(
            logits.to(device)[:, 1:],
            targets.to(device)[:, 1:],
            reference=reference.to(device)[:, 1:],
            documents=documents,
            slices={"half": documents % 2},
            by_class=True,
            losses="quadratic",
        )
        return cb.evaluate(scores, losses=["log", "linear", "quadratic"], by=["half", "class"]).to_dict()

    assert_same(evaluate_on("cuda"), evaluate_on("cpu"), rel=2e-3)


def test_a_reference_may_lie_on_the_other_device(rng):
    logits, targets = sequences(rng)
    pairs = [(logits, logits), (logits.cuda(), logits), (logits, logits.cuda()), (logits.cuda(), logits.numpy())]
    scores = [cb.from_logits(model * 1.1, targets, reference=true, documents=range(40)) for model, true in pairs]
    kl = [only(cb.evaluate(item)).reference.kl.mean for item in scores]
    assert kl == pytest.approx([kl[0]] * 4, rel=1e-4)


def test_a_repeated_call_gives_the_same_digits():
    torch.manual_seed(0)
    logits, targets = torch.randn(3000, 1000, device="cuda") * 3, torch.randint(1000, (3000,))

    def evaluate():
        halves = {"half": np.arange(3000) % 2}
        scores = cb.from_logits(logits, targets, reference=logits * 0.9, slices=halves, by_class=True)
        return cb.evaluate(scores, by=["half", "class"]).to_dict()

    assert_same(evaluate(), evaluate(), rel=1e-12)


def test_a_map_is_fitted_and_applied_alike(rng):
    logits, targets = sequences(rng)
    on_cpu, on_gpu = (cb.LogitMap.fit(logits.to(device) * 1.5, targets.to(device)) for device in ("cpu", "cuda"))
    mapped = on_gpu(logits.cuda())
    assert mapped.is_cuda
    torch.testing.assert_close(mapped.cpu(), on_cpu(logits), rtol=2e-3, atol=2e-3)
    torch.testing.assert_close(LogitMapProcessor(on_cpu)(None, logits[0].cuda()).cpu(), on_cpu(logits[0]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("loss", ["log", "shifted-loglog", "linear"])
def test_a_local_loss_has_the_same_value_and_gradient(rng, dtype, loss):
    logits, targets = sequences(rng, dtype)

    def step_on(device):
        leaf = logits.flatten(0, 1).to(device).requires_grad_()
        value = LocalLoss(loss, warmup_steps=0, reduction="sum")(leaf, targets.flatten().to(device))
        return value.cpu(), torch.autograd.grad(value, leaf)[0].cpu()

    torch.testing.assert_close(step_on("cuda"), step_on("cpu"))


def test_log_loss_is_cross_entropy_under_autocast_and_when_compiled(rng):
    logits, targets = (tensor.flatten(0, 1).cuda() for tensor in sequences(rng, torch.bfloat16))
    expected = torch.nn.functional.cross_entropy(logits.double(), targets).item()
    with torch.autocast("cuda", torch.bfloat16):
        assert local_loss(logits, targets, "log").item() == pytest.approx(expected, rel=1e-5)
    assert torch.compile(local_loss)(logits, targets, "log").item() == pytest.approx(expected, rel=1e-5)


def test_the_torchmetrics_metric_gives_the_same_figures(rng):
    logits, targets = sequences(rng)

    def compute_on(device):
        metric = AuditMetric().to(device)
        for batch, labels in zip(logits.to(device).split(8), targets.to(device).split(8), strict=True):
            metric.update(batch * 1.2, labels, reference=batch)
        return {name: value.item() for name, value in metric.compute().items()}

    assert compute_on("cuda") == pytest.approx(compute_on("cpu"), rel=2e-3)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_the_trainer_lowers_the_loss_that_the_callback_logs(tmp_path, bfloat16):
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(64).view(8, 8)]
    options = {"max_steps": 20, "learning_rate": 1e-2, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(tmp_path, bf16=bfloat16, **options)
    trainer = use_loss(transformers.Trainer(tiny.llama(), arguments, train_dataset=rows, eval_dataset=rows), "log")
    trainer.add_callback(AuditCallback(trainer))
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()
    assert trainer.model.device.type == "cuda" and after["eval_loss"] < before["eval_loss"] / 2
    assert after["eval_audit_log"] == pytest.approx(after["eval_loss"], rel=1e-3)


@pytest.mark.parametrize("device", [None, "cuda:0", "auto"])
def test_a_language_model_gives_the_same_scores(rng, chat_models, device):
    rows = tiny.conversations(rng, 30)
    on_gpu, on_cpu = (cb.score(LanguageModel(chat_models[0], device=name), rows) for name in (device, "cpu"))
    np.testing.assert_allclose(on_gpu.logprob, on_cpu.logprob, atol=1e-4)


@pytest.mark.parametrize("keep", ["all", "64"])
def test_a_saved_reference_serves_on_either_device(rng, cli, chat_models, keep):
    base, tuned = (f"hf:{folder}" for folder in chat_models)
    data = write_rows("data.jsonl", [{"text": text} for text in sentences(rng, 60, words=40)])
    kl = []
    for saved_on, judged_on in [("cpu", "cpu"), ("cuda", "cuda"), ("cpu", "cuda"), ("cuda", "cpu")]:
        saved = f"{saved_on}-{judged_on}.parquet"
        cli("score", base, "--data", data, "--device", saved_on, "--keep-distribution", "--sketch", keep, "-o", saved)
        result = cli("evaluate", f"m={tuned}", "--reference", saved, "--data", data, "--device", judged_on, "--json")
        kl.append(result.json["models"]["m"]["reference"]["kl"]["mean"])
    assert kl == pytest.approx([kl[0]] * 4, rel=2e-3)


def test_a_model_has_no_kl_from_itself(rng, chat_models):
    base = f"hf:{chat_models[0]}"
    result = cb.run({"same": base}, data=sentences(rng, 60, words=40), reference=base, device="cuda")
    assert result.models["same"].reference.kl.mean == 0


def test_a_language_model_is_calibrated_alike(rng, chat_models):
    texts, means = sentences(rng, 80, words=40), []
    for device in ("cpu", "cuda"):
        calibrated = cb.calibrate(LanguageModel(chat_models[0], device=device), texts[:60])
        means.append(raw_means(cb.evaluate(cb.score(calibrated, texts[60:]))))
    assert means[1] == pytest.approx(means[0], rel=2e-3)
