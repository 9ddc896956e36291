"""The choice of what follows a result's first screen, and in which order."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from calibrant._analysis.metrics import Metric
from calibrant._core.results import Bucket, Comparison, Divergence, Gate, Result
from calibrant._report.blocks import Block, Note, Plot, Quotation, Section, Sentences, TextTable
from calibrant._report.formatting import format_number, format_percent, look_up_metric, sanitise, shorten_names
from calibrant._report.sections import audit_text, guide, ranking, slice_text, tables, verdict
from calibrant._report.sections.sources import describe_sources

# "details" is every table, for a terminal. "paper" has those tables at greater length and with the models' full names.
# "report" also explains, plots and quotes.
Depth: TypeAlias = Literal["details", "paper", "report"]
DIAGNOSTICS = ("gate", "warnings", "sources")  # the keys of the sections that the command writes to standard error

_MAX_ROWS = {"details": 12, "paper": 60, "report": 40}  # of slices or classes
_MAX_BUCKETS = {"details": 18, "paper": 1000, "report": 40}
_MAX_PLOTTED_MODELS = 4
_MAX_TABULATED_MODELS = 10  # so that a report fits in a comment on a pull request
_MAX_SLICE_AUDITS = 6
_MAX_QUOTED_BUCKETS = 6
_MAX_QUOTED_PAIRS = 3
_DARKEST_SURPRISAL = 17  # nats; a token that is at least this surprising gets the darkest shade


def build_sections(result: Result, depth: Depth) -> list[Section]:
    """Return what is shown of a result at this depth, in order."""
    sections = map(_drop_empty_blocks, _SectionBuilder(result, depth).build_all())
    return [section for section in sections if section.blocks]


def _drop_empty_blocks(section: Section) -> Section:
    blocks = []
    for block in section.blocks:
        if isinstance(block, Section):
            block = _drop_empty_blocks(block)
            if not block.blocks:
                continue
        elif isinstance(block, Sentences) and not block.rows:
            continue
        blocks.append(block)
    return replace(section, blocks=blocks)


@dataclass(frozen=True)
class _SectionBuilder:
    """The builder of each topic's section, as far as the depth calls for it. A section may come out empty."""

    result: Result
    depth: Depth

    @property
    def is_report(self) -> bool:
        return self.depth == "report"

    @property
    def labels(self) -> dict[str, str]:
        """What each model is called in tables."""
        if self.depth == "paper":
            return {name: name for name in self.result.models}
        return shorten_names(self.result.models)

    @property
    def featured_models(self) -> list[str]:
        """The models that are shown in full. In a report, those are the leaders and the baseline."""
        if not self.is_report:
            return list(self.result.models)
        baseline = next(iter(self.result.models))
        leaders = [rank.name for rank in self.result.ranking[:_MAX_PLOTTED_MODELS]]
        return leaders if baseline in leaders else [*leaders[:-1], baseline]

    @property
    def tabulated_models(self) -> list[str]:
        """The leading models, which get tables in a report even if they are not featured."""
        return [rank.name for rank in self.result.ranking[:_MAX_TABULATED_MODELS]]

    def make_notes(self, *texts: str) -> list[Block]:
        """Return explanatory paragraphs for a report, and nothing at other depths."""
        return [Note(text) for text in texts] if self.is_report else []

    def make_plot(self, caption: str, kind: str, result: Result | None = None, **arguments: str | None) -> list[Block]:
        """Return one plot for a report, and nothing at other depths. `result` replaces the builder's own."""
        return [Plot(sanitise(caption), result or self.result, {"kind": kind, **arguments})] if self.is_report else []

    def build_all(self) -> Iterator[Section]:
        """Yield the sections that belong at this depth, in order. Some may be empty."""
        result = self.result
        if result.gate is not None:
            yield build_gate(result.gate, names_flags=self.is_report)
        yield Section("warnings", "All the notes", [Sentences([("", sanitise(text)) for text in result.warnings])])
        names = self.tabulated_models if self.is_report else list(result.models)
        yield Section("verdict", "Findings", [Sentences(verdict.describe_result(result, names))])
        if len(result.models) > 1:
            yield self.build_ranking()
        yield from map(self.build_slices, slice_text.group_by_field(result))
        yield self.build_classes()
        yield self.build_losses()
        if self.is_report:
            yield self.build_most_different()
        yield self.build_divergences()
        yield self.build_audits(against_reference=True)
        yield self.build_audits(against_reference=False)
        yield self.build_flagged_buckets()
        yield Section("terms", "What the terms mean", self.make_notes(*guide.explain_terms(result)))
        setup = guide.describe_setup(result) if self.is_report else ()
        yield Section(
            "sources", "Sources", [Sentences([*setup, *(("read", line) for line in describe_sources(result))])]
        )

    def build_ranking(self) -> Section:
        result = self.result
        blocks: list[Block] = [ranking.make_table(result, self.labels), *self.make_notes(guide.explain_ranking(result))]
        if ranking.find_checkpoints(result):
            blocks += self.make_plot("The numbered models in order", "checkpoints")
        if len(result.models) > 2:
            blocks += self.make_plot("How far each model is behind the best", "ranking")
        return Section("ranking", ranking.make_title(result), blocks)

    def build_slices(self, field: slice_text.FieldSlices) -> Section:
        """Return one field's tables of slices and, in a report, their plot and the audits of miscalibrated slices."""
        max_rows = _MAX_ROWS[self.depth]
        slice_tables = [
            table.truncate(max_rows).drop_empty_columns()
            for table in slice_text.make_slice_tables(field, self.labels, complete=self.depth in ("paper", "report"))
        ]
        if not self.is_report:
            return Section("slices", "", slice_tables)
        by = sanitise(field.name)
        audit_tables = [
            tables.make_audit_table(f"Audit of {name} where {by} is {slice_text.label_slice(part)}", audit, max_rows)
            for part in field.slices
            for name, model in part.models.items()
            if (audit := model.calibration) and audit.verdict == "miscalibrated"
        ]
        blocks = [
            Note(guide.SLICES.format(field=by)),
            *self.make_plot(f"By {by}", "slices", by=field.name),
            *slice_tables[:3],
            Section("", f"More tables by {by}", slice_tables[3:], folded=True),
            Section("", "The audits of miscalibrated slices", audit_tables[:_MAX_SLICE_AUDITS], folded=True),
        ]
        return Section("slices", f"By {by}", blocks)

    def build_classes(self) -> Section:
        """Return the featured models' audits by class. A report adds plots, and folds away the other models' tables."""
        blocks: list[Block] = []
        other_tables: list[Block] = []
        for name, model in self.result.models.items():
            if model.classes is None:
                continue
            class_tables = slice_text.make_class_tables(self.labels[name], model.classes, _MAX_ROWS[self.depth])
            if name not in self.featured_models:
                other_tables += class_tables
            elif class_tables:
                blocks += [*self.make_plot(f"Classes of {name}", "classes", model=name), *class_tables]
        if not blocks or not self.is_report:
            return Section("classes", "", blocks)
        blocks = [Note(guide.CLASSES), *blocks, Section("", "The other models", other_tables, folded=True)]
        return Section("classes", "Classes", blocks)

    def build_losses(self) -> Section:
        """Return the tables of losses and differences and, in a report, their plots."""
        result = self.result
        blocks: list[Block] = [
            *tables.make_summary_tables(result, self.labels, explained=self.is_report),
            Note(verdict.explain_intervals(result)),
        ]
        if any(loss.calibrated for model in result.models.values() for loss in model.losses.values()):
            blocks.append(Note(guide.CALIBRATED_LOSS))
        if not self.is_report:
            return Section("losses", "", blocks)

        has_many_models = len(result.models) > _MAX_PLOTTED_MODELS
        leader = result.ranking[0].name if has_many_models else None  # whose pairs alone are then plotted
        pairs = (pair for pair in result.comparisons if pair.difference and leader in (None, pair.a, pair.b))
        for loss in dict.fromkeys(pair.loss for pair in pairs):
            blocks += self.make_plot(f"Paired differences in {loss}", "differences", model=leader, loss=loss)
        for loss in result.settings["losses"]:
            blocks += self.make_plot(f"Raw and calibrated {loss} loss", "losses", loss=loss)
        if has_many_models:
            blocks = [Section("", "The tables for all the models", blocks, folded=True)]
        return Section("losses", "Losses and differences", [Note(guide.explain_tables(result)), *blocks])

    def build_most_different(self) -> Section:
        """Return the documents on which the other models differ most from the baseline."""
        pairs = _choose_most_different_pairs(self.result)
        if not pairs:
            return Section("documents", "", [])
        quoted = [_quote_documents(pair, look_up_metric(self.result, pair.loss)) for pair in pairs]
        return Section(
            "documents",
            "The documents that differ most",
            [Note(guide.MOST_DIFFERENT), *quoted],
            fallback_tables=[tables.make_document_table(pair) for pair in pairs],
        )

    def build_divergences(self) -> Section:
        """Return the positions at which each model has the most KL from the reference."""
        references = {
            name: model.reference
            for name, model in self.result.models.items()
            if model.reference and model.reference.divergences
        }
        divergence_tables = {name: tables.make_divergence_table(name, each) for name, each in references.items()}
        if not references or not self.is_report:
            return Section("divergences", "", [_list_divergences(table) for table in divergence_tables.values()])
        blocks: list[Block] = [Note(guide.DIVERGENCES)]
        for name in self.featured_models:
            if reference := references.get(name):
                quotations = [_quote_divergence(position, name, reference.name) for position in reference.divergences]
                blocks.append(Section("", sanitise(name), quotations))
        fallback_tables = [divergence_tables[name] for name in self.tabulated_models if name in references]
        return Section("divergences", "Where they diverge most", blocks, fallback_tables=fallback_tables)

    def build_audits(self, *, against_reference: bool) -> Section:
        """Return the models' audits, against the data or against the reference. Only featured models get plots."""
        names = [*self.tabulated_models, *self.featured_models] if self.is_report else self.featured_models
        blocks: list[Block] = []
        other_tables: list[Block] = []
        for name in dict.fromkeys(names):
            model = self.result.models[name]
            if against_reference and model.reference and (audit := model.reference.calibration):
                title = f"Audit of {name} against {model.reference.name}: {audit.verdict}"
            elif not against_reference and (audit := model.calibration):
                title = f"Audit of {name}: {audit.verdict}, total variation {format_number(audit.total_variation, 3)}"
            else:
                continue
            table = tables.make_audit_table(title, audit, _MAX_BUCKETS[self.depth])
            if name not in self.featured_models:
                other_tables.append(table)
                continue
            # The plots read `calibration`, so the audit goes there even if it is the one against the reference.
            alone = replace(self.result, models={name: replace(model, calibration=audit)})
            blocks.append(table)
            blocks += self.make_plot(f"Reliability of {name}: observed over expected mass", "reliability", alone)
            if not against_reference:
                blocks += self.make_plot(f"Surprisal (-ln q) under {name}, observed and expected", "surprisal", alone)
        if not self.is_report or not (blocks or other_tables):
            return Section("audit", "", blocks)
        blocks.append(Section("", "The other models", other_tables, folded=True))
        if against_reference:
            blocks = [Note(guide.REFERENCE_AUDIT), *blocks]
            return Section("reference-audit", "Audit against the reference", blocks)
        return Section("audit", "Audit", [Note(guide.AUDIT), *blocks])

    def build_flagged_buckets(self) -> Section:
        """Return the outcomes and documents behind each featured model's worst buckets. A report adds excerpts."""
        blocks: list[Block] = []
        for name in self.featured_models:
            buckets = audit_text.find_flagged_buckets(self.result.models[name].calibration)
            if self.is_report:
                blocks += [_quote_bucket(name, bucket) for bucket in buckets[:_MAX_QUOTED_BUCKETS]]
            else:
                rows = [(audit_text.format_range(each), audit_text.list_bucket_contents(each)) for each in buckets[:3]]
                whose = f" of {self.labels[name]}" if len(self.result.models) > 1 else ""
                title = sanitise(f"Behind the worst buckets{whose}:")
                blocks.append(Sentences([(label, text) for label, text in rows if text], title))
        if not blocks or not self.is_report:
            return Section("buckets", "", blocks)
        blocks = [Note(guide.FLAGGED), *blocks]
        return Section("buckets", "Behind the flagged buckets", blocks, fallback_tables=[])


def build_gate(gate: Gate, *, names_flags: bool = False) -> Section:
    """Return the outcome of each check. One that was not judged names its flag in any case."""
    rows = []
    for check in gate.checks:
        outcome, reason = verdict.describe_check(check)
        rows.append((outcome, f"--{check.name}: {reason}" if names_flags and check.passed is not None else reason))
    return Section("gate", "Gate passed" if gate.passed else "Gate not passed", [Sentences(rows)])


def _choose_most_different_pairs(result: Result) -> list[Comparison]:
    """Return the few comparisons with the baseline whose most different document differs most.

    Each other model has at most one: that under `rank_by`, or else its first.
    """
    baseline = next(iter(result.models))
    pairs: dict[str, Comparison] = {}
    for pair in result.comparisons:
        is_preferred = pair.b not in pairs or pair.loss == result.settings.get("rank_by")
        if pair.a == baseline and pair.most_different and is_preferred:
            pairs[pair.b] = pair
    return sorted(pairs.values(), key=lambda pair: -abs(pair.most_different[0].difference))[:_MAX_QUOTED_PAIRS]


def _quote_documents(pair: Comparison, metric: Metric) -> Section:
    """Return the documents that differ most, with red where the first model is better and blue where the second is."""
    sign = 1 if metric.higher_is_better else -1  # of a difference that favours the first model
    quotations = []
    if any(document.tokens for document in pair.most_different):
        legend = [(f"{pair.a} is better", 0.5), ("  ", 0.0), (f"{pair.b} is better", -0.5)]
        quotations.append(Quotation("", [(sanitise(text), shade, False, "") for text, shade in legend]))
    for document in pair.most_different:
        largest = max([1e-9, *map(abs, document.differences)])  # never 0, as the shades are divided by it
        spans = [
            (sanitise(token), sign * 0.85 * difference / largest, False, f"{difference:+.3g}")
            for token, difference in zip(document.tokens, document.differences, strict=True)
        ]
        caption = f"{document.difference:+.3g} from document {document.document}"
        if abs(document.difference) > 0:
            caption += f", in favour of {pair.a if sign * document.difference > 0 else pair.b}"
        quotations.append(Quotation(sanitise(caption), spans, prompt=sanitise(document.prompt or "")))
    return Section("", sanitise(f"{pair.a} minus {pair.b} in {pair.loss}"), quotations)


def _list_divergences(table: TextTable) -> Sentences:
    """Return the first two rows of a table of divergences, which is too wide for a terminal, as sentences."""
    rows = [
        (f"KL {kl}", f"{where}\nreference: {reference_top}\nmodel: {model_top}")
        for where, reference_top, model_top, kl in table.rows[:2]
    ]
    return Sentences(rows, table.title)


def _quote_divergence(position: Divergence, model: str, reference: str) -> Quotation:
    """Return the text that leads up to a position, with the likeliest outcomes of each side there."""
    caption = f"KL {position.kl:.3g}"
    if position.document is not None:
        caption += f", document {position.document}"
    caption += f", row {position.row:,}"
    if position.ruled_out is not None:
        caption += f"; it rules out {position.ruled_out!r}"
    spans = [(sanitise(position.context), 0.0, False, ""), (sanitise(position.outcome), 0.0, True, "")]
    details = [
        (sanitise(reference), tables.format_top_outcomes(position.reference_top)),
        (sanitise(model), tables.format_top_outcomes(position.model_top)),
    ]
    return Quotation(sanitise(caption), spans, details)


def _quote_bucket(name: str, bucket: Bucket) -> Section:
    """Return the outcomes, the documents and the excerpts that lie behind a flagged bucket."""

    def format_share(label: str, observed: float, expected: float) -> str:
        text = f"{label!r} {format_percent(observed)}"
        return text if math.isnan(expected) else f"{text} (expected {format_percent(expected)})"

    outcomes = ", ".join(format_share(row["outcome"], row["observed"], row["expected"]) for row in bucket.outcomes)
    documents = ", ".join(format_share(row["document"], row["observed"], row["expected"]) for row in bucket.documents)
    details = [(label, sanitise(text)) for label, text in (("Outcomes", outcomes), ("Documents", documents)) if text]
    quotations = [Quotation("", [], details)]
    for excerpt in bucket.excerpts:
        spans = [
            (sanitise(token), min(nats / _DARKEST_SURPRISAL, 1), is_in_bucket, f"{format_number(nats, 2)} nats")
            for token, nats, is_in_bucket in zip(excerpt.tokens, excerpt.surprisals, excerpt.in_bucket, strict=True)
        ]
        quotations.append(
            Quotation(sanitise(f"document {excerpt.document}"), spans, prompt=sanitise(excerpt.prompt or ""))
        )
    shares = f"{format_percent(bucket.observed)} observed, {format_percent(bucket.expected)} expected"
    return Section("", sanitise(f"{name}, probability {audit_text.format_range(bucket)}: {shares}"), quotations)
