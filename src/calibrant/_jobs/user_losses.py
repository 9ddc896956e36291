"""`--loss FILE.py:NAME`. Only what a user types is run this way, and never a name that a saved file holds."""

import os
import re
import runpy
from collections.abc import Iterable

from calibrant._base.errors import CalibrantError, first_line, quote
from calibrant._core.losses import Loss, LossLike


def load_user_losses(losses: LossLike | Iterable[LossLike]) -> list[LossLike]:
    """Return the losses, with each `FILE.py:NAME` replaced by the `Loss` that the file defines under that name."""
    return [
        _load(loss) if isinstance(loss, str) else loss
        for loss in ([losses] if isinstance(losses, str | Loss) else losses)
    ]


def _load(text: str) -> LossLike:
    match = re.fullmatch(r"(.+\.py)(?::(.*))?", text)
    if match is None:
        return text
    path, name = os.path.expanduser(match[1]), match[2]
    if not os.path.isfile(path):
        raise CalibrantError(f"there is no file {quote(path, 200)} for --loss; check the path")
    try:
        defined = runpy.run_path(path, run_name="user_loss")
    except Exception as error:  # It is the user's own code, which may raise anything.
        raise CalibrantError(f"{path} fails with {type(error).__name__}: {first_line(error)}; mend it") from error
    if isinstance(loss := defined.get(name), Loss):
        return loss
    found = [f"{match[1]}:{key}" for key, value in defined.items() if isinstance(value, Loss)]
    advice = (
        f"give --loss {' or '.join(found)}" if found else 'define one, as in mine = calibrant.Loss("mine", function)'
    )
    raise CalibrantError(f"{quote(text, 200)} names no calibrant.Loss; {advice}")
