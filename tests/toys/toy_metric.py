"""A whole metric: the share of outcomes to which the model gave at least an even chance."""

import numpy as np

from calibrant._analysis.metrics import Metric

LIKELY = Metric(
    name="likely",
    label="share of likely outcomes",
    values=lambda scores: scores.logprob >= np.log(0.5),
    description="An outcome is likely if the model gave it a probability of at least a half.",
    higher_is_better=True,
    bounds=(0.0, 1.0),
    interval="proportion",
    format="percent",
)
