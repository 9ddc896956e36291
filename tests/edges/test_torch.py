import copy
import socket
from datetime import timedelta

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.nn.functional import cross_entropy, log_softmax

import calibrant as cb
from calibrant._core.losses import list_loss_names, loss as find_loss
from calibrant.torch import AuditMetric, LocalLoss, local_loss, logprob_loss

LOCAL = [*(name for name in list_loss_names() if not find_loss(name).power_sum_term), "tailr:0.1"]
pytestmark = pytest.mark.filterwarnings("ignore:.*(unbounded below|wreck training)")


def batch(shape=(4, 7, 3), dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    logits = (torch.randn(shape, generator=generator) * 2).to(dtype).requires_grad_()
    targets = torch.randint(shape[1], (shape[0], *shape[2:]), generator=generator)
    targets.view(-1)[1] = -100
    return logits, targets


def value_and_gradient(function, logits):
    value = function(logits)
    return value, torch.autograd.grad(value.sum(), logits)[0]


@pytest.mark.parametrize("shape", [(5, 7), (4, 7, 3), (2, 7, 3, 2), (9, 70_000)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
def test_log_is_cross_entropy(shape, reduction, weighted):
    logits, targets = batch(shape)
    options = {
        "reduction": reduction,
        "weight": torch.linspace(0.5, 2, shape[1], dtype=torch.float64) if weighted else None,
    }
    for expected in (targets, logits.detach().flip(0).softmax(1)):
        ours = value_and_gradient(lambda x, t=expected: local_loss(x, t, "log", **options), logits)
        torch.testing.assert_close(
            ours, value_and_gradient(lambda x, t=expected: cross_entropy(x, t, **options), logits)
        )


@pytest.mark.parametrize("name", LOCAL)
@pytest.mark.parametrize("per", ["token", "sequence"])
def test_values_and_gradcheck(name, per):
    logits, targets = batch()
    logprob = -cross_entropy(logits, targets, reduction="none")
    expected = cb.loss(name)(logprob[targets != -100] if per == "token" else logprob.sum(1)).mean()
    torch.testing.assert_close(local_loss(logits, targets, name, per=per), expected)
    torch.testing.assert_close(logprob_loss(logprob, name, mask=targets != -100, per=per), expected)
    assert torch.autograd.gradcheck(lambda x: local_loss(x, targets, name, per=per), logits)


@pytest.mark.parametrize("name", LOCAL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_are_finite_at_both_ends(name, dtype):
    logits = torch.tensor(
        [[20, 0], [200, 0], [5000, 0], [0, -torch.inf], [0, 30], [0, 500]], dtype=dtype, requires_grad=True
    )
    with torch.autocast("cpu", torch.bfloat16):
        _, gradient = value_and_gradient(lambda x: local_loss(x, torch.zeros(6, dtype=torch.long), name), logits)
    assert gradient.isfinite().all()
    assert (
        value_and_gradient(lambda x: logprob_loss(x, name), torch.tensor([0.0, -50.0], requires_grad=True))[1]
        .isfinite()
        .all()
    )


def test_bytes_as_targets():
    logits, targets = torch.randn(256, 256), torch.arange(256).byte()
    assert torch.allclose(local_loss(logits, targets, "log"), torch.nn.functional.cross_entropy(logits, targets))


def test_loglog_near_one():
    value, gradient = value_and_gradient(
        lambda x: local_loss(x, torch.tensor(0), "loglog"), torch.tensor([20.0, 0], requires_grad=True)
    )
    assert [value.item(), *gradient.tolist()] == pytest.approx([-20, -1, 1], abs=1e-5)


@pytest.mark.parametrize("name", ["log", "loglog", "linear"])
@pytest.mark.parametrize("per", ["token", "sequence"])
def test_a_batch_with_every_label_ignored(name, per):
    logits, targets = batch()
    value, gradient = value_and_gradient(lambda x: local_loss(x, torch.full_like(targets, -100), name, per=per), logits)
    assert value == 0 and not gradient.any()


@pytest.mark.parametrize(
    ("name", "weight"), [("dft", lambda q: q), ("gce", lambda q: q**0.7), ("tailr:0.2", lambda q: q / (0.2 + 0.8 * q))]
)
def test_presets_have_their_methods_gradients(name, weight):
    logits, targets = batch()

    def published(x):
        nats = cross_entropy(x, targets, reduction="none")
        return (weight((-nats).exp().detach()) * nats).sum()

    ours = value_and_gradient(lambda x: local_loss(x, targets, name, reduction="sum"), logits)[1]
    torch.testing.assert_close(ours, value_and_gradient(published, logits)[1])


def test_warming_up():
    logits, targets = batch()
    module, (log, linear) = (
        LocalLoss("linear", warmup_steps=2),
        (local_loss(logits, targets, name).item() for name in ("log", "linear")),
    )
    assert [module(logits, targets).item() for _ in range(4)] == pytest.approx(
        [log, (log + linear) / 2, linear, linear]
    )
    assert copy.deepcopy(module).steps == 4


@pytest.mark.parametrize("name", ["shifted-loglog", "box-cox:0.7"])
def test_it_compiles_into_one_graph(name):
    logits, targets = batch(dtype=torch.float32)
    for function in (LocalLoss(name), lambda x, t: local_loss(x, t, name)):
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(
            *(value_and_gradient(lambda x, f=f: f(x, targets), logits) for f in (compiled, function))
        )


def test_mistakes():
    logits, targets = batch()
    with pytest.raises(cb.CalibrantError, match="transpose"):
        local_loss(logits.transpose(1, 2), targets, "log")
    with pytest.raises(cb.CalibrantError, match=r"targets\[0, 0\] is 7"):
        local_loss(logits, torch.full_like(targets, 7), "log")
    with pytest.raises(cb.CalibrantError, match="negate"):
        logprob_loss(-log_softmax(logits, 1), "log")
    with pytest.warns(UserWarning, match="unbounded below"):
        LocalLoss("loglog")


def metric_batches():
    generator = torch.Generator().manual_seed(1)
    return [
        (torch.randn(size, 20, 30, generator=generator) * 2, torch.randint(30, (size, 20), generator=generator))
        for size in (3, 9, 1, 5, 4)
    ]


def one_rank(rank, port, folder):
    torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", timedelta(seconds=120), 2, rank)
    metric = AuditMetric()
    for pair in metric_batches()[rank::2]:
        metric.update(*pair)
    torch.save(metric.compute(), folder / str(rank))
    metric.reset()
    metric.update(*metric_batches()[0])
    assert metric.evaluation().models["model"].documents == 6  # the same three sequences on each rank
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_give_the_single_process_metric(tmp_path, monkeypatch):
    metric = AuditMetric()
    first, *_ = (metric(*pair) for pair in metric_batches())
    logits, targets = map(torch.cat, zip(*metric_batches(), strict=True))
    expected = cb.evaluate(cb.from_logits(logits, targets, documents=np.arange(22))).models["model"]
    assert metric.compute()["linear_calibrated"] == pytest.approx(expected.losses["linear"].calibrated.mean)
    assert first["log"] == pytest.approx(cross_entropy(logits[:3].transpose(1, 2), targets[:3]).item())
    assert metric.evaluation().models["model"].documents == 22
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
    torch.multiprocessing.spawn(one_rank, (port, tmp_path), 2)
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / rank), metric.compute())


@pytest.mark.parametrize("size", [1, 7, 300])
def test_the_metric_keeps_equal_sequences_apart_however_they_are_batched(size):
    logits, targets = torch.zeros(300, 2, 2), torch.zeros(300, 2, dtype=torch.long)
    whole, batched = AuditMetric(), AuditMetric()
    whole.update(logits, targets)
    for pair in zip(logits.split(size), targets.split(size), strict=True):
        batched(*pair)
    assert batched.evaluation().models["model"].documents == 300
    torch.testing.assert_close(batched.compute(), whole.compute())


def test_the_metric_keeps_its_rows_over_a_batch_with_nothing_to_score():
    metric, logits, targets = AuditMetric(["log"]), torch.randn(4, 30, 7), torch.randint(7, (4, 30))
    values = [metric(logits, batch) for batch in (targets, torch.full_like(targets, -100), targets)]
    assert values[1] == {} and metric.evaluation().models["model"].observations == 240
