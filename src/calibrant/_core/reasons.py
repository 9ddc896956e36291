"""Why a comparison has no winner, or a pilot gives no plan."""

from enum import Enum

# With fewer independent units, not even a sign test can reach 95%.
MIN_SAMPLE_SIZE_FOR_WINNER = 6


def is_enough_for_winner(effective_size: float) -> bool:
    """Return whether an effective sample size, rounded to the nearest whole number, can show a winner."""
    return not effective_size < MIN_SAMPLE_SIZE_FOR_WINNER - 0.5


class Reason(Enum):
    """Code tests for the member. Its value is the sentence that users see, with blanks for a model and a loss."""

    # No amount of data gives a winner.
    DIFFERENT_TOKENS = "not comparable: the models cut the text into different tokens"
    DIFFERENT_TEXT = (
        "not comparable: the models were scored on different parts of the text, as their windows, tokenizers or chat "
        "templates differ"
    )
    CENSORED = "censored values hide the largest losses"
    MAY_BE_INFINITE = "{model} rules out some tokens, so its KL may be infinite; --sketch all would show it"
    BOTH_INFINITE = "both losses are infinite"
    UNDEFINED = "{loss} is not known for one of the models"
    OWN_OUTPUT = "the scores of {model} are of its own output, not of held-out data"
    NO_SPECTRUM = "{model} has no spectrum, and raw {loss} rewards overconfidence"
    IMPROPER = "this loss is not proper even among calibrated models"
    UNSAMPLED_BUCKET = "the data reaches a bucket that a model's samples miss"
    UNSTABLE = "{loss} is unstable where q exceeds 1/e; use shifted-loglog"
    LOSES_TEXT = "the tokenizer or vocabulary of {model} loses some of the text, so its losses are too low"
    OLD_START_TOKEN = "an earlier release scored one of them after another start token; score it again"
    SPELLS_END_TOKEN = "{model} has to spell out the token that ends a reply; give prompt and completion as text"
    NOT_NORMALISED = "the probabilities of {model} do not add up to 1"
    NO_SCALE = "the scores of {model} have no stated scale; pass --recalibrate, or --values logits if they are logits"
    BIASED = "{loss} is biased upward, and more so for some models than for others"
    NO_DIRECTION = "it is not known whether more is better; give --metric {loss}:higher or --metric {loss}:lower"
    SLICE_NOT_RECALIBRATED = "raw {loss} rewards overconfidence, and a slice is not recalibrated on its own"
    # More data would, but the pilot has no difference to plan from.
    COARSE_BUCKETS = "there are too few observations to recalibrate {model}"
    # The difference means what it should, so a study can be planned from it.
    FEW_UNITS = f"a winner needs data worth at least {MIN_SAMPLE_SIZE_FOR_WINNER} independent documents or draws"
    NOT_ROBUST = "{model} leads, but not under every way of recalibrating"
    WORSE_RAW = "{model} is worse as it stands"
    # These qualify a plan.
    NO_SPREAD = "the pilot shows no spread to plan from"
    NO_DIFFERENCE = "the pilot shows no difference; give --difference"
    PILOTS_DIFFERENCE = "if the pilot's difference is the true one; it may well be 0"
    OTHER_BUCKETS = "at least, as the verdict also tries other buckets"

    def explain(self, model: str = "", loss: str = "") -> str:
        """Return the sentence, with the model and the loss that it is about."""
        return self.value.format(model=model, loss=loss)
