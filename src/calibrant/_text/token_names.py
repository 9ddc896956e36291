"""What tokens are called as classes."""

from weakref import WeakKeyDictionary

import numpy as np

from calibrant._base.arrays import Array
from calibrant._text.backend import Backend

_KNOWN = WeakKeyDictionary[Backend, Array]()


def token_names(backend: Backend, count: int) -> Array:
    """Each one's text or, if that is not whole or another token has it too, how the tokenizer writes it."""
    if len(_KNOWN.get(backend, ())) < count:
        spellings = backend.spellings() or []
        known = min(count, len(spellings) or backend.vocabulary().size)
        texts, names = backend.decode([[token] for token in range(known)]) or [], dict[str, None]()
        for token in range(count):
            choices = (*texts[token : token + 1], *spellings[token : token + 1])
            whole = (name for name in choices if name and "\ufffd" not in name and name not in names)
            names[next(whole, f"(token {token})")] = None
        _KNOWN[backend] = np.array(list(names), object)
    return _KNOWN[backend] if len(_KNOWN[backend]) == count else _KNOWN[backend][:count]
