"""Pass or fail, for users' own CI."""

from __future__ import annotations

import math

from calibrant._analysis.result import BITS_PER_BYTE, Result
from calibrant._errors import CalibrantError


def failures(result: Result, margin: float | None, calibration: bool) -> list[str]:
    """Why the candidates fail. With several models the first is the baseline, and is not itself judged.

    A candidate is worse if the whole interval of its raw loss minus the baseline's lies above `margin`, under the
    first loss or, across tokenizers, in bits per byte. What cannot be judged is refused, never passed.
    """
    baseline, *candidates = result.models
    found = []
    for name in (candidates or [baseline]) if calibration else ():
        audit = result.models[name].calibration
        if audit is None or all(math.isnan(bucket.ratio.low) for bucket in audit.buckets):
            raise CalibrantError(f"--fail-if-miscalibrated cannot judge {name}, which has no audit; see the warnings")
        found += [f"{name} is miscalibrated"] * (audit.verdict == "miscalibrated")
    for name in candidates if margin is not None else ():
        item = next(item for item in result.comparisons if (item.a, item.b) == (baseline, name))
        assert item.loss in (result.settings["losses"][0], BITS_PER_BYTE) and margin is not None
        if item.raw_difference is None or math.isnan(item.raw_difference.high):
            raise CalibrantError(f"--fail-if-worse cannot judge {name}: {item.reason}")
        if -item.raw_difference.high > margin:
            found.append(
                f"{name} is worse than {baseline} under {item.loss} by {-item.raw_difference.mean:.4g}, more than the "
                f"margin of {margin:g}"
            )
    return found
