"""A whole reader: after the line `#bits`, each line is a document of surprisals in bits."""

from itertools import islice

import numpy as np

from calibrant._core.columns import Columns
from calibrant._core.provenance import Provenance
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin


def recognises(file):
    return file.kind == "text" and file.first_nonblank_line() == "#bits"


def read(file, request):
    for number, line in enumerate(islice(file.lines(), 1, None)):
        logprob = -np.log(2) * np.array(line.split(), float)
        documents = np.full(len(logprob), f"{request.prefix}{number}", object)
        yield Scores.of(Columns(logprob, documents=documents), origin=Origin(source=Provenance("toy", unit="bits")))
