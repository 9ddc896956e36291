"""A result without anything that quotes the held-out data, for a report that is to be posted."""

import re
from dataclasses import replace

from calibrant._core.results import Audit, Comparison, ModelResult, Result

# A value as `quote` writes it: between quotation marks, or cut short after 3 dots with no closing mark.
_QUOTATION = re.compile(r"""(?<![\w])(?P<mark>['"])(?:\\.|(?!(?P=mark))[^\\])*(?:(?P=mark)|$)""")


def without_excerpts(result: Result) -> Result:
    """Return the result with no token, outcome or passage of the data, and with nothing quoted in its warnings.

    The labels of documents, slices and classes stay, as the figures mean nothing without them.
    """
    slices = tuple(
        replace(part, models={name: _strip_model(model) for name, model in part.models.items()})
        for part in result.slices
    )
    return replace(
        result,
        warnings=tuple(map(_strip_warning, result.warnings)),
        caveats=tuple(replace(caveat, summary=_strip_warning(caveat.summary)) for caveat in result.caveats),
        models={name: _strip_model(model) for name, model in result.models.items()},
        comparisons=tuple(map(_strip_comparison, result.comparisons)),
        slices=slices,
    )


def _strip_warning(warning: str) -> str:
    # A quotation that was cut short has no closing mark, so nothing after it can be told from it.
    before, cut, _ = warning.partition("...")
    return _QUOTATION.sub("(not quoted)", before + cut)


def _strip_comparison(pair: Comparison) -> Comparison:
    documents = tuple(replace(document, tokens=(), differences=(), prompt=None) for document in pair.most_different)
    return replace(pair, most_different=documents)


def _strip_audit(audit: Audit | None) -> Audit | None:
    if audit is None:
        return None
    return replace(audit, buckets=tuple(replace(bucket, outcomes=(), excerpts=()) for bucket in audit.buckets))


def _strip_model(model: ModelResult) -> ModelResult:
    reference = model.reference
    if reference is not None:
        reference = replace(reference, calibration=_strip_audit(reference.calibration), divergences=())
    return replace(model, calibration=_strip_audit(model.calibration), reference=reference)
