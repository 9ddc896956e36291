"""The reference of `score(model, texts, reference=...)`: another language model, or scores that kept theirs."""

from collections.abc import Iterator, Sequence
from typing import Protocol, runtime_checkable

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError
from calibrant._core.batch import Batch
from calibrant._models.abilities import Progress, Referring
from calibrant._text.backend import Backend
from calibrant._text.outlines import Outline, check_alike
from calibrant._text.referring import Given, Role, referent_of, rows_at_a_time
from calibrant._text.rows import Row
from calibrant._text.windows import Script


@runtime_checkable
class _Scorer(Protocol):
    @property
    def backend(self) -> Backend: ...

    def method(self, rows: Sequence[Row]) -> dict[str, object]: ...

    def tokens(self) -> dict[str, object]: ...

    def settings(self, rows: Sequence[Row]) -> dict[str, object]: ...

    def script(self, rows: Sequence[Row], labels: Array) -> Script: ...

    def perform(
        self,
        script: Script,
        spectrum: bool,
        powers: Sequence[float],
        progress: Progress | None,
        rows: Sequence[Row],
        role: Role | None,
    ) -> Batch: ...


def _outline(scorer: _Scorer, script: Script, rows: Sequence[Row]) -> Outline:
    return Outline.of(scorer.backend.name, scorer.method(rows) | scorer.tokens(), [script.contexts()])


def parts(
    model: _Scorer, script: Script, rows: Sequence[Row], labels: Array, referring: Referring
) -> Iterator[tuple[Script, Given]]:
    """The model's script in parts, each with the reference's rows."""
    reference, keeping = referring.reference, referring.keeping
    if isinstance(reference, _Scorer):
        check_alike(_outline(reference, reference.script(rows, labels), rows), _outline(model, script, rows))
        referent = referent_of(reference.backend.name or "reference", reference.settings(rows) | keeping.settings())
        for part in script.parts(rows_at_a_time(keeping.sketch, model.backend.vocabulary().size)):
            kept = reference.perform(part, False, (), None, rows, keeping).columns.kept
            assert kept is not None
            yield part, Given(referent, kept)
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
    check_alike(Outline.of(name, settings, [kept.context]), _outline(model, script, rows))
    yield script, Given(referent_of(name, settings), kept)
