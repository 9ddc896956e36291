"""The reference of `score(model, texts, reference=...)`: another language model, or scores that kept theirs."""

from collections.abc import Iterator, Sequence
from typing import Protocol, runtime_checkable

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError
from calibrant._core.batch import Batch
from calibrant._models.protocols import Progress, Referring
from calibrant._text.backend import Backend
from calibrant._text.outlines import InputFingerprint, check_alike
from calibrant._text.referring import ReferenceRows, Role, referent_of, rows_at_a_time
from calibrant._text.rows import Row
from calibrant._text.windows import TokenizedShard


@runtime_checkable
class _Scorer(Protocol):
    @property
    def backend(self) -> Backend: ...

    def method(self, rows: Sequence[Row]) -> dict[str, object]: ...

    def tokens(self) -> dict[str, object]: ...

    def settings(self, rows: Sequence[Row]) -> dict[str, object]: ...

    def script(self, rows: Sequence[Row], labels: Array) -> TokenizedShard: ...

    def perform(
        self,
        script: TokenizedShard,
        spectrum: bool,
        powers: Sequence[float],
        progress: Progress | None,
        rows: Sequence[Row],
        role: Role | None,
    ) -> Batch: ...


def _outline(scorer: _Scorer, script: TokenizedShard, rows: Sequence[Row]) -> InputFingerprint:
    return InputFingerprint.of(scorer.backend.name, scorer.method(rows) | scorer.tokens(), [script.contexts()])


def parts(
    model: _Scorer, script: TokenizedShard, rows: Sequence[Row], labels: Array, referring: Referring
) -> Iterator[tuple[TokenizedShard, ReferenceRows]]:
    """The model's script in parts, each with the reference's rows."""
    reference, keeping = referring.reference, referring.keeping
    if isinstance(reference, _Scorer):
        check_alike(_outline(reference, reference.script(rows, labels), rows), _outline(model, script, rows))
        referent = referent_of(reference.backend.name or "reference", reference.settings(rows) | keeping.settings())
        for part in script.parts(rows_at_a_time(keeping.sketch, model.backend.vocabulary().size)):
            kept = reference.perform(part, False, (), None, rows, keeping).columns.kept
            assert kept is not None
            yield part, ReferenceRows(referent, kept)
        return
    if not isinstance(reference, Batch) or (kept := reference.columns.kept) is None:
        raise CalibrantError(
            "the reference of a language model is another LanguageModel, or Scores from score(..., "
            "keep_distribution=True)"
        )
    settings = reference.origin.settings
    name = str(settings.get("model") or "reference")
    if referring.sized and kept.ids is not None and settings["sketch"] != keeping.sketch:
        raise CalibrantError(f"the reference was kept as a sketch of {settings['sketch']} entries; leave out sketch=")
    check_alike(InputFingerprint.of(name, settings, [kept.context]), _outline(model, script, rows))
    yield script, ReferenceRows(referent_of(name, settings), kept)
