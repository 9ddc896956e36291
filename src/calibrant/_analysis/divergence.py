"""How far a model is from its reference (docs/methods.md#references)."""

from calibrant._analysis.calibration.reference_audit import audit_against
from calibrant._analysis.estimator import Estimator
from calibrant._analysis.metrics import KL, TOP1_AGREEMENT, TOTAL_VARIATION
from calibrant._core.reference import HEAD, ReferenceStats
from calibrant._core.results import ReferenceResult
from calibrant._stats.intervals import Level

_OVER_A_TABLE = "exact, over all the outcomes of the table"
_QUANTILES = ("0.5", "0.9", "0.99", "0.999", "1")


def result_against(estimator: Estimator, name: str, level: Level) -> ReferenceResult | None:
    """Return how far a model is from its reference, if it was scored against one."""
    model = estimator.summary.models[name]
    if (reference := model.reference) is None:
        return None
    kl = estimator.interval(level, KL, name)
    if model.divergences is None:  # a model of whole outcomes has one distribution, and so one KL
        quantiles = dict.fromkeys(_QUANTILES, kl.mean)
    else:
        quantiles = {share: model.divergences.quantile(float(share)) for share in _QUANTILES}
    return ReferenceResult(
        name=reference.reference_id.name,
        kl=kl,
        total_variation=estimator.interval(level, TOTAL_VARIATION, name),
        top1_agreement=estimator.interval(level, TOP1_AGREEMENT, name),
        kl_quantiles=quantiles,
        calibration=audit_against(model, reference, level, estimator.criteria.evaluation_options.tolerance),
        method=_method(reference),
        divergences=reference.worst,
    )


def _method(against: ReferenceStats) -> str:
    if against.exact is not None:
        return _OVER_A_TABLE
    if (size := against.reference_id.sketch) is None:
        return "from llama.cpp's clipped base file" if against.reference_id.clipped else "exact"
    return (
        f"from a sketch of {size:,} entries a position. Means are unbiased, but a sketch can miss a token that the "
        f"model rules out and the reference gives under 1/{size * HEAD:.0f}, and its quantiles miss probability that "
        "the model moves to where the reference has almost none"
    )
