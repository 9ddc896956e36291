"""Adding to a result the prompts of the replies that it quotes, as scores hold only the replies."""

from collections.abc import Iterable
from dataclasses import replace

from calibrant._core.results import Audit, Result
from calibrant._files.data.reading import Data
from calibrant._text.rows import Completion, Conversation, Row

_MAX_CHARACTERS = 300


def add_prompts(result: Result, data: Iterable[Data]) -> Result:
    """Return the result with the prompt of each quoted document that has one, and that is a single row of the data."""
    audits = [model.calibration for model in result.models.values() if model.calibration]
    wanted = {document.document for pair in result.comparisons for document in pair.most_different}
    wanted |= {excerpt.document for audit in audits for bucket in audit.buckets for excerpt in bucket.excerpts}
    prompts: dict[str, str | None] = {}
    for batch in data if wanted else ():
        for label, row in zip(map(str, batch.labels), batch.outcomes, strict=True):
            if label in wanted:
                prompts[label] = None if label in prompts else _find_prompt(row)

    def with_prompts(audit: Audit | None) -> Audit | None:
        if audit is None:
            return None
        buckets = (
            replace(
                bucket, excerpts=tuple(replace(each, prompt=prompts.get(each.document)) for each in bucket.excerpts)
            )
            for bucket in audit.buckets
        )
        return replace(audit, buckets=tuple(buckets))

    comparisons = (
        replace(
            pair, most_different=tuple(replace(each, prompt=prompts.get(each.document)) for each in pair.most_different)
        )
        for pair in result.comparisons
    )
    models = {
        name: replace(model, calibration=with_prompts(model.calibration)) for name, model in result.models.items()
    }
    return replace(result, models=models, comparisons=tuple(comparisons))


def _find_prompt(row: Row) -> str | None:
    """Return the start of a prompt or, of a conversation, of what the user said in it."""
    if isinstance(row, Conversation):
        text = " / ".join(str(message["content"]) for message in row.messages if message["role"] == "user")
    else:
        text = row.prompt if isinstance(row, Completion) else ""
    return (text if len(text) <= _MAX_CHARACTERS else text[:_MAX_CHARACTERS] + "…") or None
