"""What the files of earlier releases lack. Each function brings one kind of header up to today's form.

Release 68b900e wrote format 1 before language models had a choice of protocol, and before scores recorded how they
were read.
"""

import re
from typing import Any

from calibrant._base.options import DOCUMENTS


def upgrade_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a model's saved settings, with the protocol that a language model of release 68b900e was run under."""
    return {"protocol": DOCUMENTS, **settings} if "window" in settings else settings  # only language models have one


def upgrade_scores_header(header: dict[str, Any]) -> dict[str, Any]:
    """Return the header of a file of scores, with every key that is written today."""
    origin = header["origin"] | {"settings": upgrade_settings(header["origin"]["settings"])}
    # Release 5a84ff0 said only in a note that an ARPA model was not normalised, or that an end token was spelt out.
    notes = " ".join(origin["notes"])
    masses = re.search(r"probabilities add up to between (\S+) and (\S+),", notes)
    excess_mass = 0.0 if masses is None else float(masses[2] if float(masses[2]) > 1 else masses[1]) - 1
    origin = {"joined_sentences": False, "excess_mass": excess_mass, "size": None, **origin}
    origin = {"task": None, "metrics": (), "has_arbitrary_scale": False, **origin}
    origin.setdefault("spells_end_token", "which is no control token of this model" in notes)
    return {"source": None, "lost_bytes": 0, "words": 0, **header, "origin": origin}


def upgrade_language_model_header(header: dict[str, Any]) -> dict[str, Any]:
    """Return the header of a calibrated language model, with every key that is written today."""
    settings = upgrade_settings(header["settings"])
    defaults = {"source": f"hf:{settings['model']}", "score": None, "chat_template": None, "default_window": False}
    return {**defaults, **header, "settings": settings}


def predates_fingerprint(settings: dict[str, Any]) -> bool:
    """Return whether a language model's saved settings are of release 5a84ff0 or earlier.

    Those releases did not record its configuration, and began some chat models' texts with the token that opens a turn.
    """
    return "window" in settings and "configuration" not in settings


def is_trusted_shard(header: dict[str, Any]) -> bool:
    """Return whether a checkpoint's shard can be used as it is.

    Those of release 68b900e do not count the text that a tokenizer loses, and are wrong for a calibrated table of
    integers, so they are scored again.
    """
    return header.get("source") is not None
