# The public names. Type checkers read this file, and so does lazy_loader, which needs the imports to be relative.

from . import gguf as gguf, hf as hf, sklearn as sklearn, theory as theory, torch as torch
from ._base.errors import CalibrantError as CalibrantError
from ._calibration.calibrate import calibrate as calibrate
from ._calibration.logit_map import LogitMap as LogitMap
from ._calibration.model import CalibratedModel as CalibratedModel, Repair as Repair
from ._core.losses import Loss as Loss, loss as loss
from ._core.provenance import ModelSize as ModelSize, Provenance as Provenance
from ._core.results import (
    Audit as Audit,
    Bucket as Bucket,
    Caveat as Caveat,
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
from ._core.scores import Scores as Scores
from ._core.spectrum import Spectrum as Spectrum
from ._core.totals import Certificate as Certificate
from ._jobs.evaluate import evaluate as evaluate
from ._jobs.from_arrays import from_logits as from_logits, from_probabilities as from_probabilities
from ._jobs.loading import load as load
from ._jobs.run import run as run
from ._jobs.score import score as score
from ._models.fitting import FitReport as FitReport, fit as fit
from ._models.ngram.model import NGram as NGram
from ._models.protocols import Model as Model
from ._models.table import Table as Table
from ._report.evaluation import Evaluation as Evaluation
from ._report.plots.plot import plot as plot

__version__: str
