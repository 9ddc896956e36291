"""The last step of an evaluation, which adds the warnings and the gates to the figures."""

from dataclasses import replace

from calibrant._analysis.criteria import Criteria
from calibrant._analysis.estimator import Estimator
from calibrant._analysis.evaluate import analyse
from calibrant._analysis.summary.summary import Summary
from calibrant._checks.gates import check_gates
from calibrant._checks.warnings import collect_warnings
from calibrant._core.results import Result


def build_result(summary: Summary, criteria: Criteria) -> Result:
    """Return the figures of a summary, with their warnings and the outcome of any gates."""
    estimator = Estimator.of(summary, criteria)
    result = analyse(estimator)
    warnings = collect_warnings(result, estimator)
    return replace(
        result, warnings=tuple(warnings), caveats=tuple(warnings.values()), gate=check_gates(result, estimator)
    )
