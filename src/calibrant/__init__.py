"""Evaluate, calibrate and train probability models over huge discrete domains, under losses beyond log loss."""

import importlib
from typing import TYPE_CHECKING

from calibrant._base import VERSION

__version__ = VERSION

# Each name is imported on first use, so that `calibrant --help` does not wait for NumPy.
_NAMES = {
    "_base.errors": "CalibrantError",
    "_calibration.calibrate": "calibrate",
    "_calibration.logit_map": "LogitMap",
    "_calibration.model": "CalibratedModel Repair",
    "_core.totals": "Certificate",
    "_core.losses": "Loss loss",
    "_core.provenance": "Provenance",
    "_core.results": (
        "ModelResult LossResult Estimate Audit Bucket OutcomeShare DocumentShare Excerpt Comparison Gate Check "
        "ReferenceResult Divergence Slice SliceMean DocumentDifference ClassAudit ClassRow Rank"
    ),
    "_core.scores": "Scores",
    "_core.spectrum": "Spectrum",
    "_files.models.saved": "load",
    "_jobs.evaluate": "evaluate",
    "_jobs.run": "run",
    "_logits.scoring": "from_logits from_probabilities",
    "_models.protocols": "Model",
    "_models.fitting": "fit FitReport",
    "_models.ngram.model": "NGram",
    "_jobs.score": "score",
    "_models.table": "Table",
    "_report.evaluation": "Evaluation",
    "_report.plots.plot": "plot",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
_EDGES = ("gguf", "hf", "sklearn", "theory", "torch")

if TYPE_CHECKING:
    from calibrant import gguf as gguf, hf as hf, sklearn as sklearn, theory as theory, torch as torch
    from calibrant._base.errors import CalibrantError as CalibrantError
    from calibrant._calibration.calibrate import calibrate as calibrate
    from calibrant._calibration.logit_map import LogitMap as LogitMap
    from calibrant._calibration.model import CalibratedModel as CalibratedModel, Repair as Repair
    from calibrant._core.losses import Loss as Loss, loss as loss
    from calibrant._core.provenance import Provenance as Provenance
    from calibrant._core.results import (
        Audit as Audit,
        Bucket as Bucket,
        Check as Check,
        ClassAudit as ClassAudit,
        ClassRow as ClassRow,
        Comparison as Comparison,
        Divergence as Divergence,
        DocumentDifference as DocumentDifference,
        DocumentShare as DocumentShare,
        Estimate as Estimate,
        Excerpt as Excerpt,
        Gate as Gate,
        LossResult as LossResult,
        ModelResult as ModelResult,
        OutcomeShare as OutcomeShare,
        Rank as Rank,
        ReferenceResult as ReferenceResult,
        Slice as Slice,
        SliceMean as SliceMean,
    )
    from calibrant._core.scores import Scores as Scores
    from calibrant._core.spectrum import Spectrum as Spectrum
    from calibrant._core.totals import Certificate as Certificate
    from calibrant._files.models.saved import load as load
    from calibrant._jobs.evaluate import evaluate as evaluate
    from calibrant._jobs.run import run as run
    from calibrant._jobs.score import score as score
    from calibrant._logits.scoring import from_logits as from_logits, from_probabilities as from_probabilities
    from calibrant._models.fitting import FitReport as FitReport, fit as fit
    from calibrant._models.ngram.model import NGram as NGram
    from calibrant._models.protocols import Model as Model
    from calibrant._models.table import Table as Table
    from calibrant._report.evaluation import Evaluation as Evaluation
    from calibrant._report.plots.plot import plot as plot
else:
    # Hidden from type checkers, which then catch a misspelt name.
    __all__ = sorted(_HOMES)

    def __dir__() -> list[str]:
        return [*_HOMES, *_EDGES]

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return getattr(importlib.import_module(f"calibrant.{_HOMES[name]}"), name)
        if name in _EDGES:
            return importlib.import_module(f"calibrant.{name}")
        raise AttributeError(f"module 'calibrant' has no attribute {name!r}")
