"""Evaluate, calibrate and train probability models over huge discrete domains, under losses beyond log loss."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from calibrant._errors import CalibrantError as CalibrantError
    from calibrant._evaluation import Evaluation as Evaluation
    from calibrant._evaluation import evaluate as evaluate
    from calibrant._loading import load as load
    from calibrant._logits import from_logits as from_logits
    from calibrant._logits import from_probabilities as from_probabilities
    from calibrant._losses import Loss as Loss
    from calibrant._losses import loss as loss
    from calibrant._models.calibration import calibrate as calibrate
    from calibrant._models.fitting import fit as fit
    from calibrant._models.logit_map import LogitMap as LogitMap
    from calibrant._models.ngram import NGram as NGram
    from calibrant._models.protocol import Model as Model
    from calibrant._models.scoring import score as score
    from calibrant._models.table import Table as Table
    from calibrant._report.plots import plot as plot
    from calibrant._scores import Scores as Scores
    from calibrant._spectrum import Spectrum as Spectrum

__version__ = "0.1.0"

# Each name is imported on first use, so that `calibrant --help` does not wait for NumPy.
_HOMES = {
    "CalibrantError": "_errors",
    "Evaluation": "_evaluation",
    "Loss": "_losses",
    "LogitMap": "_models.logit_map",
    "Model": "_models.protocol",
    "NGram": "_models.ngram",
    "Scores": "_scores",
    "Spectrum": "_spectrum",
    "Table": "_models.table",
    "calibrate": "_models.calibration",
    "evaluate": "_evaluation",
    "fit": "_models.fitting",
    "from_logits": "_logits",
    "from_probabilities": "_logits",
    "load": "_loading",
    "loss": "_losses",
    "plot": "_report.plots",
    "score": "_models.scoring",
}
__all__ = list(_HOMES)


def __dir__() -> list[str]:
    return [*__all__, "hf", "theory", "torch"]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"calibrant.{_HOMES[name]}"), name)
    if name in __dir__():
        return importlib.import_module(f"calibrant.{name}")
    raise AttributeError(f"module 'calibrant' has no attribute {name!r}")
