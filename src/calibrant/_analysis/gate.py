"""Pass or fail, for users' own CI. Of several models the first is the baseline, which only `max_kl` judges."""

import math

from calibrant._analysis.reference import OVER_A_TABLE
from calibrant._core.results import KL, Check, Gate, Result

WORSE, MISCALIBRATED, MAX_KL = "fail-if-worse", "fail-if-miscalibrated", "max-kl"
_LEAST_DOCUMENTS = 20


def gate(result: Result, margin: float | None, calibration: bool, max_kl: float | None) -> Gate | None:
    """The checks that were asked for, if any were. What cannot be judged has not passed."""
    baseline, *candidates = result.models
    checks = []
    if calibration:
        checks += [_calibrated(result, name) for name in candidates or [baseline]]
    if margin is not None:
        checks += [_no_worse(result, baseline, name, margin) for name in candidates]
    if max_kl is not None:
        checks += [_near(result, name, max_kl) for name in result.models]
    return Gate(all(check.passed for check in checks), tuple(checks)) if checks else None


def _calibrated(result: Result, name: str) -> Check:
    audit = result.models[name].calibration
    if audit is None or all(math.isnan(bucket.ratio.low) for bucket in audit.buckets):
        why = f"--{MISCALIBRATED} cannot judge {name}, which has no audit; see the warnings"
        return Check(MISCALIBRATED, name, None, why)
    if (classes := result.models[name].classes) and classes.verdict == "miscalibrated":
        return Check(MISCALIBRATED, name, False, f"{name} is miscalibrated by class")
    return Check(MISCALIBRATED, name, audit.verdict != "miscalibrated", f"{name} is {audit.verdict}")


def _no_worse(result: Result, baseline: str, name: str, margin: float) -> Check:
    """Worse means that the whole interval of the raw difference is past the margin, in the pair's first comparison."""
    item = next(item for item in result.comparisons if (item.a, item.b) == (baseline, name) and item.loss != KL)
    if item.raw_difference is None or math.isnan(item.raw_difference.high):
        return Check(WORSE, name, None, f"--{WORSE} cannot judge {name}: {item.reason}")
    if -item.raw_difference.high <= margin:
        return Check(WORSE, name, True, f"{name} is not clearly worse than {baseline} by more than {margin:g}")
    why = (
        f"{name} is worse than {baseline} under {item.loss} by {-item.raw_difference.mean:.4g}, more than the "
        f"margin of {margin:g}"
    )
    return Check(WORSE, name, False, why)


def _near(result: Result, name: str, most: float) -> Check:
    """It passes only on evidence."""
    model = result.models[name]
    if model.reference is None:
        return Check(MAX_KL, name, None, f"--{MAX_KL} cannot judge {name}, which was not scored against a reference")
    kl = model.reference.kl
    known = model.reference.method == OVER_A_TABLE  # so that the data plays no part
    figure = f"the KL of {name} from {model.reference.name} is {kl.mean:.4g}"
    if not known and model.documents < _LEAST_DOCUMENTS:
        why = f"{figure}, but on {model.documents} document(s), and a pass takes at least {_LEAST_DOCUMENTS}"
        return Check(MAX_KL, name, False, why)
    figure += f" ({kl.low:.4g} to {kl.high:.4g})" if kl.low < kl.high else ""
    if not known and model.documents == model.observations:
        figure += f" if its {model.documents:,} rows are independent"
    if kl.high < most:
        return Check(MAX_KL, name, True, f"{figure}, below {most:g}")
    why = f"not below {most:g}" if kl.low >= most else f"which may be over {most:g}; more data would tell"
    return Check(MAX_KL, name, False, f"{figure}, {why}")
