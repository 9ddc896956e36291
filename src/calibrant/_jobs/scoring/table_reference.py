"""A table as the reference of a model of whole outcomes."""

from calibrant._base.errors import CalibrantError
from calibrant._core.reference import ReferenceStats
from calibrant._models.reference import divergence_from_table
from calibrant._models.scoring import OutcomeScorer
from calibrant._models.table import Table
from calibrant._text.first_tokens import FirstTokens
from calibrant._text.model import TokenModel


def measure_against_table(scorer: OutcomeScorer, table: Table, name: str) -> ReferenceStats:
    """Return a model's exact divergence from a table."""
    if isinstance(scorer.model, TokenModel | FirstTokens):
        raise CalibrantError("a table is no reference for a language model; give another language model")
    return divergence_from_table(scorer.model, table, name)
