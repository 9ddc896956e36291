"""The notes that bear on the answer, and the one next step."""

from collections.abc import Iterator

from calibrant._analysis.calibration.cost import is_worth_repair
from calibrant._analysis.metrics import KL, LOG_LOSS
from calibrant._core.fields import CLASS
from calibrant._core.results import Caveat
from calibrant._report.blocks import Note
from calibrant._report.formatting import format_count, join_names, sanitise
from calibrant._report.nouns import get_sampling_unit
from calibrant._report.screen.digits import write_estimate
from calibrant._report.screen.figures import list_asked_metrics
from calibrant._report.screen.subjects import Subjects
from calibrant._report.sections import audit_text, ranking

_CHOOSING_A_LIMIT = (
    "--max-kl LIMIT names the smallest model within a KL that you accept. An exact copy has 0, and each 0.01 costs "
    "about 1% in perplexity."
)
_IMPORTANCE = ("high", "medium", "low")
_MAX_MORE_DATA = 100  # times the data at hand; a need for more is not worth stating


def list_notes(subjects: Subjects) -> list[Caveat]:
    """Return the result's findings beside the answer and its warnings, those that matter most first."""
    findings = [*_describe_zeros(subjects), *(Caveat(text, "medium") for text in _list_findings(subjects))]
    notes = sorted([*findings, *subjects.result.caveats], key=lambda note: _IMPORTANCE.index(note.importance))
    return [Caveat(sanitise(note.summary), note.importance) for note in notes]


def _describe_zeros(subjects: Subjects) -> Iterator[Caveat]:
    """Yield a note on the models that gave some of the data probability 0, unless the answer is about that."""
    models = {name: model for name, model in subjects.result.models.items() if model.zero_probability}
    if not models or (len(subjects.result.models) == 1 and not subjects.are_copies and not subjects.pair):
        return
    if all(model.arbitrary_scale for model in models.values()):
        return
    noun = subjects.nouns.observation
    if len(models) > 2:
        names = join_names([subjects.labels[name] for name in models])
        yield Caveat(f"{names} give some {noun}s probability 0, so their log losses are infinite.", "high")
        return
    for name, model in models.items():
        text = f"{subjects.labels[name]} gives {format_count(model.zero_probability, noun)} probability 0."
        if model.loss_without_zeros:
            text += f" Its log loss on the others is {write_estimate(model.loss_without_zeros)}."
        yield Caveat(text, "high")


def _list_findings(subjects: Subjects) -> Iterator[str]:
    """Yield what could change the decision besides the answer: a lead that is not firm, and miscalibration."""
    result, labels = subjects.result, subjects.labels
    if subjects.are_copies:
        return
    if len(result.models) == 1 and not subjects.pair:
        (model,) = result.models.values()
        has_table_of_classes = CLASS in result.settings.get("by", ())
        worst_class = None if has_table_of_classes else audit_text.describe_worst_class(model.classes)
        yield from filter(None, [audit_text.describe_example(model), worst_class])
        return
    in_answer = [metric.name for metric in list_asked_metrics(subjects)] if subjects.pair else []
    yield from filter(None, [ranking.describe_disagreement(result, labels, leave_out=in_answer)])
    if (pair := ranking.find_leading_pair(result)) and pair.winner:
        yield from filter(None, [ranking.describe_fragility(result, pair, labels)])
    flawed = _find_miscalibrated(subjects)
    flaws = {labels[name]: audit_text.name_flaw(result.models[name]) for name in flawed}
    if len(flawed) == 1:
        yield audit_text.describe_calibration(labels[flawed[0]], result.models[flawed[0]], result.settings["tolerance"])
    elif flawed:
        names_by_flaw: dict[str, list[str]] = {}
        for label, flaw in flaws.items():
            names_by_flaw.setdefault(flaw if flaw.endswith("confident") else "miscalibrated", []).append(label)
        clauses = (
            f"{join_names(names)} {'are' if names[1:] else 'is'} {flaw}" for flaw, names in names_by_flaw.items()
        )
        yield f"{'; '.join(clauses)}."


def _find_miscalibrated(subjects: Subjects) -> list[str]:
    """Return the models that a repair would help, from the leader down. Zeros have a note of their own."""
    models = subjects.result.models
    return [
        rank.name
        for rank in subjects.ranks
        if is_worth_repair(models[rank.name]) and not models[rank.name].zero_probability
    ]


def suggest_next_step(subjects: Subjects) -> Note | None:
    """Return what to do next, if anything follows from the result."""
    result = subjects.result
    if any(model.arbitrary_scale for model in result.models.values()):
        return Note("--recalibrate turns the scores into probabilities, and judges those.")
    if subjects.are_copies:
        has_sizes = all(result.models[rank.name].size for rank in subjects.ranks)
        if subjects.metric is KL and result.gate is None and has_sizes and len(subjects.ranks) > 1:
            return Note(_CHOOSING_A_LIMIT)
        return None
    if _may_change_order(subjects):
        return Note("--recalibrate compares the models after a repair, which may reorder them.")
    if result.gate is None and (advice := _suggest_more_data(subjects)):  # A gate says how much it needs itself.
        return Note(advice)
    leader = subjects.ranks[0].name
    is_chosen = not any(rank.could_be_best for rank in subjects.ranks[1:]) and not any(
        pair.winner not in (None, leader) and leader in (pair.a, pair.b) and pair.loss == subjects.slice_metric.name
        for part in result.slices
        for pair in part.comparisons
    )
    if result.settings.get("recalibrate") or not is_chosen or not is_worth_repair(result.models[leader]):
        return None
    if command := result.repairs.get(leader):
        return Note(sanitise(command), is_command=True)
    return Note(f"repair {subjects.labels[leader]} with calibrate or, for logits, LogitMap.fit.")


def _may_change_order(subjects: Subjects) -> bool:
    """Return whether miscalibration may account for half of some model's gap in log loss, and a map can be fitted."""
    result = subjects.result
    if subjects.metric.name != LOG_LOSS.name or subjects.task not in ("classifier", "recommender", "language model"):
        return False
    return any(
        rank.name in result.repairs
        and (audit := result.models[rank.name].calibration) is not None
        and 2 * audit.cost.high >= rank.behind_best.mean > 0
        for rank in subjects.ranks[1:]
    )


def _suggest_more_data(subjects: Subjects) -> str | None:
    """Return how much more data would separate the two leading models, if either could be the best."""
    result = subjects.result
    pair = ranking.find_leading_pair(result)
    if not (pair and result.ranking[1].could_be_best and pair.documents_to_separate):
        return None
    names = f"{subjects.labels[pair.a]} and {subjects.labels[pair.b]}" if len(result.models) > 2 else "them"
    documents = result.models[pair.a].documents
    extra = pair.documents_to_separate - documents
    if not 0 < extra <= _MAX_MORE_DATA * documents:
        return None
    size = format_count(int(float(f"{extra:.2g}")), f"more {get_sampling_unit(result)}")
    return f"about {size} would separate {names}, if the gap is real."
