"""Training under local losses, and auditing while one trains. Needs the `torch` extra."""

from typing import TYPE_CHECKING

from calibrant._base.errors import import_optional

import_optional("torch", "torch")

from calibrant.torch._loss import LocalLoss, local_loss, logprob_loss  # noqa: E402

if TYPE_CHECKING:
    from calibrant.torch._metric import AuditMetric

__all__ = ["AuditMetric", "LocalLoss", "local_loss", "logprob_loss"]


def __getattr__(name: str) -> object:
    if name != "AuditMetric":
        raise AttributeError(f"module 'calibrant.torch' has no attribute {name!r}")
    import_optional("torchmetrics", "torch")
    from calibrant.torch._metric import AuditMetric

    return AuditMetric
