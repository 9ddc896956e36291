"""The one function that decides what a result shows, and in which order."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from calibrant._analysis.metrics import Metric
from calibrant._core.results import Bucket, Divergence, DocumentDifference, Result
from calibrant._report.blocks import Block, Note, Plot, Quotation, Section, Sentences
from calibrant._report.numbers import metric_in, number, percent, safe, short_names
from calibrant._report.sections import audit_text, guide, ranking, slice_text, tables, verdict

# "answer" is the terminal's first screen, "details" adds every table, and "report" also explains, plots and quotes.
Depth: TypeAlias = Literal["answer", "details", "report"]
DIAGNOSTICS = ("gate", "warnings", "sources")  # the keys of the sections that the command writes to standard error
_PLOTTED_MODELS = 4
_AUDITED_MODELS = 10  # so that a report fits in a comment
_SHOWN_BUCKETS = 6


@dataclass(frozen=True)
class _SectionBuilder:
    """Each method returns the blocks or the sections of one topic, as far as the depth calls for them."""

    result: Result
    depth: Depth

    @property
    def is_report(self) -> bool:
        return self.depth == "report"

    @property
    def labels(self) -> dict[str, str]:
        return short_names(self.result.models)

    @property
    def most_rows(self) -> int:
        return 40 if self.is_report else 12

    @property
    def plotted(self) -> list[str]:
        """The models that get plots and quotations: the leaders, and the baseline."""
        names = [rank.name for rank in self.result.ranking]
        baseline = next(iter(self.result.models))
        leaders = names[:_PLOTTED_MODELS]
        return leaders if baseline in leaders else [*leaders[:-1], baseline]

    def notes(self, *texts: str) -> list[Block]:
        return [Note(text) for text in texts if text] if self.is_report else []

    def plots(self, caption: str, kind: str, result: Result | None = None, **arguments: str | None) -> list[Block]:
        return [Plot(safe(caption), result or self.result, {"kind": kind, **arguments})] if self.is_report else []

    def sections(self) -> Iterator[Section]:
        result = self.result
        if self.is_report:
            yield Section("about", "", [Sentences(list(guide.about(result)))])
        if result.gate is not None:
            title = "Gate passed" if result.gate.passed else "Gate not passed"
            yield Section("gate", title, [Sentences(verdict.gate_lines(result))])
        if len(result.models) > 1:
            yield self.ranking()
        curve = [("curve", text)] if (text := ranking.curve(result)) else []
        sentences = Sentences([*curve, *verdict.verdicts(result, details=self.depth == "details")])
        yield Section("verdict", "Verdict", [sentences])
        yield Section("warnings", "Warnings", [Sentences([("", safe(text)) for text in result.warnings])])
        yield Section("terms", "What the terms mean", self.notes(*guide.of_verdict(result)), folded=True)
        yield self.next_steps()

        if self.depth != "answer" or len(result.models) <= verdict.FEW:
            yield from map(self.slices, slice_text.fields_of(result))
            yield self.classes()
        if self.depth != "answer":
            yield self.losses()
        if self.is_report:
            yield self.most_different()
        if self.depth != "answer" or (len(result.models) == 1 and "by" not in result.settings):
            yield self.divergences()
            yield self.audits(against_reference=True)
            yield self.audits(against_reference=False)
            yield self.flagged_buckets()
        yield Section("sources", "Sources", [Sentences(verdict.sources(result))])

    def ranking(self) -> Section:
        result = self.result
        table = None
        for intervals in (1, 2, 3):
            table = replace(ranking.table(result, self.labels, intervals), narrower=table)
        assert table is not None
        blocks: list[Block] = [replace(table, title=""), *self.notes(guide.of_ranking(result))]
        if ranking.numbered(result):
            blocks += self.plots("The numbered models in order", "checkpoints")
        if len(result.models) > 2:
            blocks += self.plots("How far each model is behind the best", "ranking")
        return Section("ranking", table.title, blocks)

    def next_steps(self) -> Section:
        steps = guide.next_steps(self.result)
        if not steps and self.is_report:
            steps = [(guide.last_resort(self.result), None)]
        blocks: list[Block] = []
        for text, command in steps:
            blocks.append(Sentences([("" if self.is_report else "next", text)]))
            if command:
                blocks.append(Note(command, is_command=True))
        return Section("next", "Next" if self.is_report else "", blocks)

    def slices(self, field: slice_text.FieldSlices) -> Section:
        slice_tables = slice_text.slice_tables(self.result, field, self.labels, self.most_rows, every=self.is_report)
        if not self.is_report:
            return Section("slices", "", slice_tables)
        audits = [
            tables.audit(f"Audit of {name} where {field.name} is {slice_text.label(item)}", audit, self.most_rows)
            for item in field.slices
            for name, model in item.models.items()
            if (audit := model.calibration) and audit.verdict == "miscalibrated"
        ]
        by = safe(field.name)
        blocks = [
            *self.notes(guide.SLICES.format(field=by)),
            *self.plots(f"By {field.name}", "slices", by=field.name),
            *slice_tables[:3],
            Section("", f"More tables by {by}", slice_tables[3:], folded=True),
            Section("", "The audits of miscalibrated slices", audits[:_SHOWN_BUCKETS], folded=True),
        ]
        return Section("slices", f"By {by}", blocks)

    def classes(self) -> Section:
        blocks, others = list[Block](), list[Block]()
        for name, model in self.result.models.items():
            class_tables = slice_text.class_tables(self.labels[name], model.classes, self.most_rows)
            if self.is_report and name not in self.plotted:
                others += class_tables
            elif class_tables:
                blocks += [*self.plots(f"Classes of {name}", "classes", model=name), *class_tables]
        if not blocks or not self.is_report:
            return Section("classes", "", blocks)
        folded = Section("", "The other models", others, folded=True)
        return Section("classes", "Classes", [*self.notes(guide.CLASSES), *blocks, folded])

    def losses(self) -> Section:
        result = self.result
        blocks: list[Block] = [
            *self.notes(guide.of_tables(result)),
            *tables.summary(result, self.labels, explained=self.is_report),
            Note(verdict.levels(result)),
        ]
        leader = result.ranking[0].name if len(result.models) > _PLOTTED_MODELS else None
        compared = (pair.loss for pair in result.comparisons if pair.difference and leader in (None, pair.a, pair.b))
        for loss in dict.fromkeys(compared):
            blocks += self.plots(f"Paired differences in {loss}", "differences", model=leader, loss=loss)
        for loss in result.settings["losses"]:
            blocks += self.plots(f"Raw and calibrated {loss} loss", "losses", loss=loss)
        return Section("losses", "Losses and differences" if self.is_report else "", blocks, folded=True)

    def most_different(self) -> Section:
        pairs = slice_text.most_moved(self.result)
        blocks: list[Block] = []
        for pair in pairs:
            metric = metric_in(self.result, pair.loss)
            quotations = [_quote_difference(item, metric) for item in pair.most_different]
            legend = [(safe(f"{name} is better"), shade, False, "") for name, shade in ((pair.a, 0.5), (pair.b, -0.5))]
            title = safe(f"{pair.a} minus {pair.b} in {pair.loss}")
            blocks.append(Section("", title, [Quotation("", legend), *quotations]))
        blocks = [*self.notes(guide.MOST_DIFFERENT), *blocks] if blocks else []
        plain = [tables.moved(pair) for pair in pairs]
        return Section("documents", "The documents that differ most", blocks, plain=plain)

    def divergences(self) -> Section:
        names = self.plotted if self.is_report else self.result.models
        references = {name: own for name in names if (own := self.result.models[name].reference) and own.divergences}
        plain = [tables.divergences(name, reference) for name, reference in references.items()]
        if not self.is_report:
            blocks: list[Block] = [
                Sentences(
                    [(f"KL {kl}", f"{at}\nreference: {p}\nmodel: {q}") for at, p, q, kl in table.rows[:2]], table.title
                )
                for table in plain
            ]
            return Section("divergences", "", blocks)
        blocks = [
            Section("", safe(name), [_quote_divergence(item, name, reference.name) for item in reference.divergences])
            for name, reference in references.items()
        ]
        blocks = [*self.notes(guide.DIVERGENCES), *blocks] if blocks else []
        return Section("divergences", "Where they diverge most", blocks, plain=plain)

    def audits(self, *, against_reference: bool) -> Section:
        names = [rank.name for rank in self.result.ranking[:_AUDITED_MODELS]] if self.is_report else self.result.models
        blocks, others = list[Block](), list[Block]()
        for name in dict.fromkeys((*names, *self.plotted)):
            model = self.result.models[name]
            if against_reference and model.reference and (audit := model.reference.calibration):
                title = f"Audit of {name} against {model.reference.name}: {audit.verdict}"
            elif not against_reference and (audit := model.calibration):
                title = f"Audit of {name}: {audit.verdict}, total variation {number(audit.total_variation, 3)}"
            else:
                continue
            table = tables.audit(title, audit, 40 if self.is_report else 18)
            if self.is_report and name not in self.plotted:
                others.append(table)
                continue
            alone = replace(self.result, models={name: replace(model, calibration=audit)})
            blocks += [table, *self.plots(f"Reliability of {name}: observed over expected mass", "reliability", alone)]
            if not against_reference:
                blocks += self.plots(f"Surprisal (-ln q) under {name}, observed and expected", "surprisal", alone)
        if not blocks or not self.is_report:
            return Section("audit", "", blocks)
        blocks.append(Section("", "The other models", others, folded=True))
        if against_reference:
            blocks = [*self.notes(guide.REFERENCE_AUDIT), *blocks]
            return Section("reference-audit", "Audit against the reference", blocks, folded=True)
        return Section("audit", "Audit", [*self.notes(guide.AUDIT), *blocks], folded=True)

    def flagged_buckets(self) -> Section:
        blocks: list[Block] = []
        for name in self.plotted if self.is_report else self.result.models:
            buckets = audit_text.flagged(self.result.models[name].calibration)
            if self.is_report:
                blocks += [_quote_bucket(name, bucket) for bucket in buckets[:_SHOWN_BUCKETS]]
            else:
                rows = [
                    (audit_text.span(bucket), text) for bucket in buckets[:3] if (text := audit_text.behind(bucket))
                ]
                whose = f" of {self.labels[name]}" if len(self.result.models) > 1 else ""
                blocks.append(Sentences(rows, safe(f"Behind the worst buckets{whose}:")))
        if not blocks or not self.is_report:
            return Section("buckets", "", blocks)
        return Section(
            "buckets", "Behind the flagged buckets", [*self.notes(guide.FLAGGED), *blocks], folded=True, plain=[]
        )


def sections_of(result: Result, depth: Depth) -> list[Section]:
    """Return what is shown of a result at this depth, in order. Every view renders this list."""
    return [pruned for section in _SectionBuilder(result, depth).sections() if (pruned := _without_empty(section))]


def _without_empty(section: Section) -> Section | None:
    """Return a section without its empty blocks, or None if nothing is left of it."""
    blocks = (_without_empty(block) if isinstance(block, Section) else block for block in section.blocks)
    kept = [block for block in blocks if block is not None and (not isinstance(block, Sentences) or block.rows)]
    return replace(section, blocks=kept) if kept else None


def _quote_difference(document: DocumentDifference, metric: Metric) -> Quotation:
    """Return a document's text, with red where the first model is better and blue where the second is."""
    largest = max([1e-9, *map(abs, document.differences)])
    sign = 1 if metric.higher_is_better else -1
    spans = [
        (safe(token), sign * 0.85 * difference / largest, False, f"{difference:+.3g}")
        for token, difference in zip(document.tokens, document.differences, strict=True)
    ]
    return Quotation(safe(f"{document.difference:+.3g} from document {document.document}"), spans)


def _quote_divergence(position: Divergence, model: str, reference: str) -> Quotation:
    caption = f"KL {position.kl:.3g}"
    caption += "" if position.document is None else f", document {position.document}"
    caption += f", row {position.row}"
    caption += "" if position.ruled_out is None else f"; it rules out {position.ruled_out!r}"
    spans = [(safe(position.context), 0.0, False, ""), (safe(position.outcome), 0.0, True, "")]
    tops = (reference, position.reference_top), (model, position.model_top)
    return Quotation(safe(caption), spans, [(safe(name), tables.likeliest(top)) for name, top in tops])


def _quote_bucket(name: str, bucket: Bucket) -> Section:
    """Return the outcomes, the documents and the excerpts that lie behind a flagged bucket."""

    def share(label: str, observed: float, expected: float) -> str:
        return f"{label!r} {percent(observed)}" + ("" if math.isnan(expected) else f" (expected {percent(expected)})")

    outcomes = ", ".join(share(row["outcome"], row["observed"], row["expected"]) for row in bucket.outcomes)
    documents = ", ".join(share(row["document"], row["observed"], row["expected"]) for row in bucket.documents)
    details = [(label, safe(text)) for label, text in (("Outcomes", outcomes), ("Documents", documents)) if text]
    quotations = [Quotation("", [], details)]
    for excerpt in bucket.excerpts:
        tokens = zip(excerpt.tokens, excerpt.surprisals, excerpt.in_bucket, strict=True)
        spans = [(safe(token), min(nats / 17, 1), hit, f"{number(nats, 2)} nats") for token, nats, hit in tokens]
        quotations.append(Quotation(safe(f"document {excerpt.document}"), spans))
    masses = f"{percent(bucket.observed)} observed, {percent(bucket.expected)} expected"
    return Section("", safe(f"{name}, probability {audit_text.span(bucket)}: {masses}"), quotations)
