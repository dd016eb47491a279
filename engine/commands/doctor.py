"""The findings about a model and its training data, from a scan of only the suspect tokens."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from glitchprober.engine.commands.scan import locate, scan_located
from glitchprober.engine.data.findings import DataSurvey, data_findings
from glitchprober.engine.data.reading import Data, Reader
from glitchprober.engine.data.search import Search
from glitchprober.engine.errors import InputError
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.model.source import Source
from glitchprober.engine.records import findings
from glitchprober.engine.records.allowing import allowed_ids
from glitchprober.engine.records.diagnosis import Finding
from glitchprober.engine.records.vocabulary import Vocabulary
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import Settings, make_settings
from glitchprober.engine.steps import Steps
from glitchprober.profiles.probe import load_probe

if TYPE_CHECKING:
    from glitchprober.engine.diagnose.backend import Backend

WORST = 8  # rows on each side that are tested for their looks alone
MOST_ADDED, MOST_FROM_DATA = 256, 512


@dataclass
class DoctorReport:
    model: str
    run: Path | None = None  # of the tokens that were tested
    findings: list[Finding] = field(default_factory=list)
    tested: int = 0
    untested: list[str] = field(default_factory=list)  # sentences
    problems: list[str] = field(default_factory=list)  # what could not be read or judged

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]


def doctor(
    data: Data, allow: Sequence[str], settings: Settings, job: Job, name: str | Source
) -> Steps[DoctorReport]:
    source, server = yield from locate(name, settings, job)
    backend: Backend | None = server
    if backend is None:
        job.stage("load")
        from glitchprober.engine.backends.local import LocalBackend

        backend = LocalBackend((yield from job.models.load(source, settings, job)), job)
    model, vocabulary, report = backend.model, backend.vocabulary, DoctorReport(source.name)
    allowed = allowed_ids(allow, vocabulary)
    added = [t for t in model.tokenizer.added_tokens_decoder if t < len(vocabulary)]
    survey = None
    if data:
        survey = yield from _survey(backend, added, data, job)
        report.problems += survey.problems
    ids = _choose_ids(vocabulary, added, survey, report)
    chosen = {"strategy": "exhaustive", "ids": ",".join(map(str, ids))}
    settings, spec = make_settings(settings.model_dump() | chosen), load_probe(settings.probe)
    try:
        run = yield from scan_located(source, server, settings, spec, False, job)
    except InputError as error:
        subject = findings.Subject(None)
        about_data = data_findings(survey, {}, allowed, vocabulary, subject) if survey else []
        report.findings = findings.merged(list(job.snapshot.findings), about_data)
        report.untested.append(f"No token was tested. {error}")
        if not report.errors:
            report.problems.append(str(error))
        return report
    _conclude(Results(run), survey, allowed, report)
    return report


def _survey(backend: "Backend", added: list[int], data: Data, job: Job) -> Steps[DataSurvey]:
    model, vocabulary = backend.model, backend.vocabulary
    job.stage("read")
    with tempfile.TemporaryDirectory() as folder:
        model.tokenizer.save_pretrained(folder)
        reader = Reader(Path(folder), vocabulary)
    looks_wrong = vocabulary.looks_untrained | vocabulary.output_looks_untrained
    by_looks = np.flatnonzero(looks_wrong & vocabulary.testable()).tolist()
    non_finite_ids = backend.loaded.non_finite_ids if backend.loaded else []
    search = Search(reader, vocabulary, [*by_looks, *added, *non_finite_ids])
    survey = DataSurvey(reader.stops, model.markers.end_of_turn, reader.problems)
    for hits in search.hits(data):
        for hit in hits:
            survey.first_hits.setdefault((hit.kind, hit.id), hit)
        search.forget({hit.id for hit in hits if hit.kind != "marker"})  # one hit is enough
        yield
    return survey


def _choose_ids(
    vocabulary: Vocabulary, added: list[int], survey: DataSurvey | None, report: DoctorReport
) -> list[int]:
    """Control tokens need no place here, since every scan examines them all."""
    testable = np.flatnonzero(vocabulary.testable())
    worst_first = testable[np.argsort(vocabulary.indicator[testable], kind="stable")]
    odd_outputs = worst_first[vocabulary.output_looks_untrained[worst_first]]
    chosen = {*worst_first[:WORST].tolist(), *odd_outputs[:WORST].tolist()}
    held = survey.ids("token") if survey else []
    for tokens, most, what in (
        (added, MOST_ADDED, "added tokens"),
        (held, MOST_FROM_DATA, "suspect tokens in the data"),
    ):
        ranked = worst_first[np.isin(worst_first, tokens)].tolist()
        chosen.update(ranked[:most])
        if left_out := len(set(ranked) - chosen):
            report.untested.append(f"{left_out:,} more {what} were not tested.")
    return sorted(chosen) or [0]


def _conclude(
    results: Results, survey: DataSurvey | None, allowed: set[int], report: DoctorReport
) -> None:
    report.run, report.tested = results.run.path, int((results.tested | results.control).sum())
    report.findings = results.findings_without(allowed)
    if survey:
        causes = results.causes_without(allowed)
        about_data = data_findings(survey, causes, allowed, results.vocabulary, results.subject)
        report.findings = findings.merged(report.findings, about_data)
    else:
        report.untested.append("No data was given, so none was checked.")
    if unchecked := results.counts["unchecked"]:
        report.untested.append(
            f"{unchecked:,} other tokens were not tested. `glitchprober scan` tests them all."
        )
    report.untested += results.manifest.notes
    if not results.manifest.confirmation:
        report.problems.append("This model fails the confirmation probes, so no token was judged.")
