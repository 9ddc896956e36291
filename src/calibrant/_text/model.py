"""What users see of a language model, whatever its back end."""

from calibrant._base.options import ModelOptions
from calibrant._base.public import wrap
from calibrant._calibration.logit_map import LogitMap
from calibrant._models.protocols import Saved
from calibrant._text.backend import Backend
from calibrant._text.first_tokens import FirstTokens, Openings
from calibrant._text.scorer import TokenScorer


class TokenModel(Saved[TokenScorer]):
    """A causal language model, which is scored token by token."""

    def __init__(self, backend: Backend, running: ModelOptions) -> None:
        self._record = TokenScorer.of(backend, running)

    def __repr__(self) -> str:
        return f"LanguageModel({self._record.backend.name!r})"

    def first_tokens(self, k: int) -> FirstTokens:
        """The model of a text's first `k` tokens as one outcome, which is audited against its own samples."""
        return wrap(FirstTokens, Openings(self._record, k))

    @property
    def logit_map(self) -> LogitMap | None:
        """The map that `calibrate` fitted, if it made this model."""
        return self._record.maps[-1] if self._record.maps else None
